//! A host with two NICs of each model, between which a guest moves.

mod long {
    use ringfence_lab::host::{self, E1000E, EDU, IGB, SECOND_EDU, VIRTIO_NET, VMXNET3};
    use ringfence_lab::{Conversation, Edu, Launch, Nic, wait_until};
    use ringfence_policies::POLICIES;

    use crate::any_engine::fault_matrix::{inside_the_guest, manuals_cells, patient};
    use crate::any_engine::moving::assert_is_heard;

    const SECOND_VIRTIO_NET: &str = "0000:00:16.0";
    /// These drivers never give up all their buffers, and `software` has no profile of their NICs.
    const KEEPERS: [&str; 2] = ["vmxnet3", "virtio_net"];

    /// The guest boots under the first of these policies, and moves under each.
    fn move_under(policies: &[&str], engine: &str, driver: &str, first: &str, nics: &[String; 2]) {
        let launch = Launch::new(&patient(policies[0]))
            .set("--engine", engine)
            .set("--memory", "size=256M")
            .flag("--may-trap");
        let mut guest =
            launch.with("--device", &nics[0]).device(EDU).boot(&format!("ringfence {driver}"));
        guest.sh("modprobe edu parks=1");
        guest.use_checked_memory(64);
        Nic::up(&guest, first).start_conversation();
        let places = [(&nics[1], SECOND_EDU), (&nics[0], EDU)];
        for (&policy, (nic, edu)) in policies.iter().zip(places.into_iter().cycle()) {
            guest.switch_to(&patient(policy));
            let old = guest.status().0["devices"].clone();
            let report;
            (guest, report) = guest
                .migrate(Launch::only_a_name().with("--device", nic).device(edu).await_guest());
            println!("{driver}, {policy}: {report}");
            let cannot_switch = policy == "direct-map" && KEEPERS.contains(&driver);
            assert_eq!(report["rereads_ram"], cannot_switch);
            assert_is_heard(&guest);
            assert_eq!(
                guest.status().text("policy_in_force").unwrap().split(',').next(),
                Some(policy)
            );
            for device in
                old.as_array().unwrap().iter().map(|it| it["host_address"].as_str().unwrap())
            {
                wait_until("the old device reaches nothing", || !host::is_bus_master(device));
            }
            if driver == "igb" {
                let cells = inside_the_guest(&Edu::with_copies(&guest, edu), false);
                assert_eq!(cells, manuals_cells(policy)[..7], "{policy}");
            }
        }
        guest.assert_memory_is_intact();
        Conversation(&guest).assert_ends_whole();
        guest.power_off();
    }

    fn move_between(engine: &str, driver: &str, first: &str, second: Option<&str>) {
        let _igb = second.is_none().then(host::give_igb_to_the_host);
        let nics = [first, second.unwrap_or(first)]
            .map(|nic| second.map_or(format!("pf={IGB}"), |_| host::sysfs(nic)));
        let is_fit = |name: &&str| *name != "software" || !KEEPERS.contains(&driver);
        let mut others = Vec::from_iter(POLICIES.iter().map(|it| it.name).filter(is_fit));
        others.retain(|name| *name != "direct-map");
        // The guest has to end on its first NIC. QEMU's vmxnet3 has no reset, so no guest can boot on a parked one.
        others.resize(others.len().next_multiple_of(2), "bounce");
        move_under(&others, engine, driver, first, &nics);
        // The second move knows from the first whether the guest can switch.
        move_under(&["direct-map"; 2], engine, driver, first, &nics);
    }

    /// The lab's peer has no VLANs, so the host's igb stands in for it.
    #[test]
    fn virtio_net_keeps_its_vlan() {
        let _igb = host::give_igb_to_the_host();
        host::sh(&format!(
            "modprobe 8021q; nic=$(ls {}/net); ip link set $nic up; ip link add link $nic name five type vlan id 5
            ip addr add 10.5.0.1/24 dev five; ip link set five up",
            host::sysfs(IGB)
        ));
        let launch = Launch::by_default().set("--initramfs", "/lab/life.cpio");
        let guest = launch.device(VIRTIO_NET).boot("ringfence virtio_net 8021q");
        guest.sh("ip link set eth0 up; /bin/ip link add link eth0 name five type vlan id 5");
        guest.sh("guest-net-up five 10.5.0.2 10.5.0.1");
        let (guest, _) =
            guest.migrate(Launch::only_a_name().device(SECOND_VIRTIO_NET).await_guest());
        guest.sh("guest-net-up five 10.5.0.2 10.5.0.1");
        guest.power_off();
    }

    /// Each driver with its two NICs. A VF has no second, because any free one will do.
    macro_rules! twins {
        ($($driver:ident: $first:expr, $second:expr;)*) => {$(
            mod $driver {
                use super::*;

                #[test]
                fn on_the_embedded_engine() {
                    move_between("embedded", stringify!($driver), $first, $second);
                }

                #[test]
                fn on_cloud_hypervisor() {
                    move_between("cloud-hypervisor", stringify!($driver), $first, $second);
                }
            }
        )*};
    }

    twins! {
        igb: IGB, Some("0000:00:0b.0");
        igbvf: host::IGB_VF, None;
        e1000e: E1000E, Some("0000:00:0a.0");
        vmxnet3: VMXNET3, Some("0000:00:0e.0");
        virtio_net: VIRTIO_NET, Some(SECOND_VIRTIO_NET);
    }
}
