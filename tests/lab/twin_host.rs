//! A host with two NICs of each model, between which a guest moves.

mod long {
    use ringfence_lab::host::{self, E1000E, EDU, IGB, SECOND_EDU, VIRTIO_NET, VMXNET3};
    use ringfence_lab::{Conversation, Edu, Launch, Nic, wait_until};
    use ringfence_policies::POLICIES;

    use crate::any_engine::fault_matrix::{inside_the_guest, manuals_cells, patient};
    use crate::any_engine::moving::assert_is_heard;

    /// Each driver with its two NICs.
    const TWINS: [(&str, [&str; 2]); 4] = [
        ("igb", [IGB, "0000:00:0b.0"]),
        ("e1000e", [E1000E, "0000:00:0a.0"]),
        ("vmxnet3", [VMXNET3, "0000:00:0e.0"]),
        ("virtio_net", [VIRTIO_NET, "0000:00:16.0"]),
    ];

    fn move_under_each_policy(engine: &str, driver: &str, first: &str, nics: [String; 2]) {
        let launch = Launch::by_default()
            .set("--engine", engine)
            .set("--memory", "size=256M")
            .flag("--may-trap");
        let mut guest =
            launch.with("--device", &nics[0]).device(EDU).boot(&format!("ringfence {driver}"));
        guest.sh("modprobe edu parks=1");
        guest.use_checked_memory(64);
        Nic::up(&guest, first).start_conversation();
        let places = [(&nics[1], SECOND_EDU), (&nics[0], EDU)];
        // `software` needs a profile of the NIC.
        let policies = POLICIES
            .iter()
            .filter(|it| it.name != "software" || !["vmxnet3", "virtio_net"].contains(&driver));
        for (policy, (nic, edu)) in policies.zip(places.into_iter().cycle()) {
            guest.switch_to(&patient(policy.name));
            let old = guest.status().0["devices"].clone();
            let report;
            (guest, report) = guest
                .migrate(Launch::only_a_name().with("--device", nic).device(edu).await_guest());
            println!("{driver}, {}: {report}", policy.name);
            assert_is_heard(&guest);
            assert_eq!(
                guest.status().text("policy_in_force").unwrap().split(',').next(),
                Some(policy.name)
            );
            for device in
                old.as_array().unwrap().iter().map(|it| it["host_address"].as_str().unwrap())
            {
                wait_until("the old device reaches nothing", || !host::is_bus_master(device));
            }
            if driver == "igb" {
                let cells = inside_the_guest(&Edu::with_copies(&guest, edu), false);
                assert_eq!(cells, manuals_cells(policy.name)[..7], "{}", policy.name);
            }
        }
        guest.assert_memory_is_intact();
        Conversation(&guest).assert_ends_whole();
        guest.power_off();
    }

    fn move_each_nic(engine: &str) {
        for (driver, nics) in TWINS {
            move_under_each_policy(engine, driver, nics[0], nics.map(host::sysfs));
        }
        let _igb = host::give_igb_to_the_host();
        move_under_each_policy(
            engine,
            "igbvf",
            host::IGB_VF,
            [(); 2].map(|()| format!("pf={IGB}")),
        );
    }

    #[test]
    fn on_the_embedded_engine() {
        move_each_nic("embedded");
    }

    #[test]
    fn on_cloud_hypervisor() {
        move_each_nic("cloud-hypervisor");
    }
}
