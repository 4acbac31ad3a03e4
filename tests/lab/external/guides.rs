//! The guides that need cloud-hypervisor, for a tenant with a user of its own.

use ringfence_lab::host::{self, E1000E, EDU, IGB_VF};
use ringfence_lab::{Edu, Guide, Launch, Nic, assert_becomes};

use crate::virtual_functions::{settings, untouched};

const MANAGEMENT: &str = include_str!("../../../docs/management-nic.md");

/// The host's root is read-only, and a tenant's user has to be made and noted.
fn allow_own_users() -> host::Changed {
    host::change(
        "modprobe tun; cp -a /etc /tmp/etc; mount --bind /tmp/etc /etc; mount -t tmpfs lib /var/lib; mkdir -p /run/ringfence",
        "umount /etc /var/lib; rm -r /tmp/etc; ip link delete mgmt-t1 2>/dev/null || true",
    )
}

#[test]
fn one_tenant_has_a_vf_a_management_nic_a_vsock_an_api_and_its_console() {
    let (_igb, _users) = (host::give_igb_to_the_host(), allow_own_users());
    let guide = Guide::new(MANAGEMENT)
        .replace(",mask=", ",mtu=1400,mask=")
        .replace("ch-remote", "/lab/external/ch-remote")
        .replace("ping -c", "busybox ping -w 60 -c");
    host::sh("chmod 755 /tmp/guide");
    guide.save(guide.block(0), "t1.toml");
    let (mut tenant, guest) = guide.launch(guide.block(1));
    for boot in 0..2 {
        guest.log_in("ringfence virtio_net");
        guest.sh("ip addr add 192.168.77.2/24 dev eth0 && ip link set eth0 up && modprobe igbvf");
        assert_eq!(guest.sh("cat /sys/class/net/eth0/address"), "02:00:00:00:01:01");
        assert_eq!(guest.number("cat /sys/class/net/eth0/mtu"), 1400);
        assert!(guide.run(2).contains("/run/ringfence/t1.d/vsock"));
        guest.sh("grep -qx 0x0013 /sys/bus/virtio/devices/*/device");
        Nic::up(&guest, IGB_VF).assert_carries_data();
        if boot == 0 {
            guest.operate("reboot --force");
        }
    }
    assert_eq!(guest.operate("logs").matches("lab guest ready").count(), 2);
    guest.process.send("echo '<0>ringfence-exit=7' >/dev/kmsg; poweroff -f");
    assert_eq!(tenant.wait(), Some(7), "{}", tenant.errors());
    assert!(tenant.errors().contains("the engine is cloud-hypervisor"));
    assert_becomes("the VFs are as they were", untouched(), settings);
}

#[test]
fn devices_come_and_go_without_an_api_socket() {
    let (_igb, _users) = (host::give_igb_to_the_host(), allow_own_users());
    let guide = Guide::new(include_str!("../../../docs/hot-plug.md"));
    let launch = Launch::by_default().set("--name", "t1").set("--engine", "cloud-hypervisor");
    let guest = launch
        .with("--disk", "/tmp/guide/root.img")
        .flag("--own-user")
        .boot_under(&["prlimit", "--memlock=unlimited"], "ringfence igbvf edu");
    for _ in 0..2 {
        assert_eq!(guide.run(0), format!("t1 has {IGB_VF}"));
        Nic::up(&guest, IGB_VF).assert_carries_data();
        assert_eq!(guest.sh("cat /sys/class/net/eth0/address"), "02:00:00:00:00:43");
        assert_eq!(guest.status().text("policy_in_force"), Some("bounce"));
        host::sh("cd /tmp/guide; rm -rf saved; ringfence snapshot t1 saved");
        host::sh("grep 'pf=.*mac=02:00:00:00:00:43' /tmp/guide/saved/tenant.toml");
        let (_, refusal) = host::ringfence("run --check --restore /tmp/guide/saved");
        assert!(refusal.to_string().contains("give --own-user"), "{refusal}");
        guide.run(1);
        assert!(!std::fs::exists(format!("{}/driver", host::sysfs(IGB_VF))).unwrap());
        assert_eq!(settings(), untouched());
    }

    let has_access = |device| {
        let group =
            format!("/dev/vfio/$(basename $(readlink {}/iommu_group))", host::sysfs(device));
        host::sh(&format!("getfacl -p {group}")).contains("rf-t1")
    };
    host::sh(&format!("ringfence device add t1 {EDU}"));
    guest.sh(&format!("until [ -e {}/driver ]; do sleep 0.2; done", guest.sysfs(EDU)));
    let edu = Edu::of(&guest, EDU);
    assert_eq!(edu.reaches_a_buffer_and_beyond(edu.alloc(2)), [true, false]);
    assert!(!has_access(EDU) && host::sh("getfacl -p /tmp/guide/root.img").contains("rf-t1"));
    let neighbour =
        Launch::idle().device(E1000E).set("--engine", "embedded").set("--name", "neighbour");
    let _neighbour = neighbour.spawn_in_background();
    for (line, cause) in [
        (format!("add t1 {E1000E}"), format!("in use by the tenant {}", neighbour.name())),
        (format!("add t1 pf={},iommu=off", host::IGB), "hides the IOMMU".into()),
        (format!("remove t1 {E1000E}"), "has no device".into()),
        (format!("add {} {EDU}", neighbour.name()), "--engine cloud-hypervisor".into()),
    ] {
        let (code, answer) = host::ringfence(&format!("device {line}"));
        assert!(
            code == 3 && answer["reason"].as_str().unwrap().contains(&cause),
            "{line}: {answer}"
        );
    }
    assert!(!has_access(E1000E) && settings() == untouched());
    host::sh(&format!("ringfence device remove t1 {}", &EDU[5..]));
    assert!(!has_access(EDU) && !host::is_in_use(EDU));

    let events = guest.events();
    assert_eq!(
        ["device-added", "device-removed"].map(|it| events.matches(it).count()),
        [3, 3],
        "{events}"
    );
    guest.power_off();
}
