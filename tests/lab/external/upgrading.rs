//! `ringfence upgrade` where cloud-hypervisor is new, or has files that only one process can have.

use ringfence_lab::host::{self, EDU, IGB_VF};
use ringfence_lab::{Conversation, Installation, Launch, Nic, wait_until};

use crate::any_engine::moving::{
    assert_is_busy, assert_is_not_upgraded, boot_busy, prepare_host, with_a_vf_and_a_disk,
};

#[test]
fn a_new_vmm_alone_loses_no_packet() {
    let (_host, installed) = (prepare_host(), Installation::make());
    let guest = boot_busy(
        &with_a_vf_and_a_disk().set("--engine", "cloud-hypervisor"),
        Installation::WRAPPER,
    );
    let (nic, tenant) =
        (Nic::named(&guest, "eth0".into(), "10.0.0.5"), guest.status().count("pid"));
    let vmm = || host::sh("pgrep -r RSD -x cloud-hyperviso");
    installed.replace("cloud-hypervisor", "/bin/false");
    assert_is_not_upgraded(&guest, "does not start");
    for policy in ["bounce", "single-use", "direct-map"] {
        guest.switch_to(policy);
        nic.change("true");
        let (before, links) = (vmm(), nic.link_changes());
        installed.renew("cloud-hypervisor");
        nic.assert_loses_no_ping(|| assert_eq!(guest.upgrade()["outage_ms"], 0));
        wait_until("only the new one runs", || !vmm().contains(&before));
        let status = guest.status();
        assert_eq!(
            (status.count("pid"), status.count("boots"), nic.link_changes()),
            (tenant, 1, links)
        );
        assert_eq!(status.0["needs_restart"], serde_json::json!([]));
        assert_is_busy(&guest);
    }
    Conversation(&guest).assert_ends_whole();
    guest.operate("reboot --force");
    guest.log_in("ringfence igbvf");
    Nic::up(&guest, IGB_VF).assert_carries_data();
    guest.power_off();
}

#[test]
fn a_tap_and_a_vsock_pass_to_the_new_programs() {
    host::sh("modprobe tun");
    let installed = Installation::make();
    let launch = Launch::by_default()
        .set("--engine", "cloud-hypervisor")
        .set("--memory", "size=256M")
        .device(EDU);
    let launch = launch
        .with("--net", "tap=moving0,ip=10.9.0.1,mask=255.255.255.0")
        .with("--vsock", "cid=3,socket=/tmp/moving.vsock");
    let guest = launch.boot_under(Installation::WRAPPER, "ringfence virtio_net");
    guest.sh("guest-net-up eth0 10.9.0.2 10.9.0.1");
    for program in ["cloud-hypervisor", "ringfence", "cloud-hypervisor"] {
        installed.renew(program);
        assert_eq!(guest.upgrade()["upgraded"][0], program);
        guest.sh("guest-net-up eth0 10.9.0.2 10.9.0.1");
        host::sh("test -S /tmp/moving.vsock");
    }
    guest.power_off();
}
