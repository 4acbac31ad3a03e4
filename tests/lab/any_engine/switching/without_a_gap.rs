//! What a switch costs a NIC with a console on it, and a disk beside it.

use ringfence_lab::host::{E1000E, IGB, NVME, NVME_IMAGE, VIRTIO_NET, VMXNET3};
use ringfence_lab::{Disk, Guest, Launch, Nic, host, wait_until};

use super::refusals::assert_stays;

const LIVE_FROM_BOUNCE: [&str; 7] = [
    "bounce,max_pinned=256M",
    "single-use",
    "shared,invalidation=deferred",
    "persistent",
    "single-use,allocator=identity",
    "persistent,granule=2M",
    "direct-map",
];

/// Reads the disk over and over, checks it, and writes a line to the console for each time.
fn keep_busy(guest: &Guest, nic: &Nic) {
    let sum = host::sh(&format!("head -c 64K {NVME_IMAGE} | md5sum"));
    let disk = Disk::of(guest, NVME).path;
    let read = format!("dd if={disk} bs=32K count=2 iflag=direct 2>/dev/null | md5sum");
    guest.sh(&format!("modprobe netconsole netconsole=@/{},@10.0.0.1/", nic.interface));
    guest.sh(
        "dmesg | grep -q 'network logging started' && : >/tmp/reads && : >/tmp/wrong && dmesg -n 4",
    );
    guest.sh(&format!(
        "(until [ -e /tmp/enough ]; do [ \"$({read})\" = '{sum}' ] || echo >>/tmp/wrong; \
        echo >>/tmp/reads; echo '<3>read' >/dev/kmsg; sleep 0.05; done &)"
    ));
}

/// `keeps_buffers` says that its driver does not give up all that it has mapped when it is closed.
fn switch_beside_a_disk(address: &str, driver: &str, keeps_buffers: bool) {
    let launch = Launch::new("direct-map").vcpus(2).device(address).device(NVME);
    let guest = launch.cmdline("printk.devkmsg=on").boot(&format!("ringfence {driver} nvme"));
    let nic = Nic::up(&guest, address);
    // The kernel's messages are not to mix with the test's own line.
    guest.sh("echo N >/sys/class/tty/ttyS0/console");
    keep_busy(&guest, &nic);
    let unnoticed = |switch: &dyn Fn()| {
        let links = nic.link_changes();
        nic.assert_loses_no_ping(switch);
        assert_eq!(nic.link_changes(), links);
    };

    if keeps_buffers {
        let holds = format!("the driver of {address} holds");
        wait_until("the forecast is a refusal", || guest.forecast("bounce").contains(&holds));
        unnoticed(&|| assert_stays(&guest, "bounce", 3, &holds));
        guest.sh(&format!("rmmod netconsole; rmmod {driver}"));
        guest.switch_to("bounce");
        guest.sh(&format!("modprobe {driver}"));
        Nic::up(&guest, address);
        guest.sh(&format!("modprobe netconsole netconsole=@/{},@10.0.0.1/", nic.interface));
    } else {
        assert_eq!(guest.forecast("bounce"), "drain");
        assert!(guest.switch_to("bounce") > 0);
        nic.change("true");
    }

    unnoticed(&|| {
        for policy in LIVE_FROM_BOUNCE {
            let reads = guest.number("wc -l </tmp/reads");
            assert_eq!((&*guest.forecast(policy), guest.switch_to(policy)), ("live", 0));
            wait_until("the disk has been read", || guest.number("wc -l </tmp/reads") > reads + 1);
        }
    });
    guest.sh("touch /tmp/enough; [ ! -s /tmp/wrong ]");
    nic.assert_carries_data();
    assert_eq!(guest.status().count("guest/failures"), 0);
    guest.power_off();
}

#[test]
fn vmxnet3() {
    switch_beside_a_disk(VMXNET3, "vmxnet3", true);
}

mod long {
    use super::*;

    #[test]
    fn igb() {
        switch_beside_a_disk(IGB, "igb", false);
    }

    #[test]
    fn e1000e() {
        switch_beside_a_disk(E1000E, "e1000e", false);
    }

    #[test]
    fn virtio_net() {
        switch_beside_a_disk(VIRTIO_NET, "virtio_net", true);
    }

    #[test]
    fn what_a_driver_never_gives_up_stays_in_place_under_bounce_and_is_listed() {
        let guest = Launch::new("persistent").device(VMXNET3).boot("ringfence vmxnet3");
        let nic = Nic::up(&guest, VMXNET3);
        let (code, reports) = host::ringfence(&format!("policy set {} bounce", guest.name));
        let kept = guest.status().count("kept_in_place");
        assert!(code == 0 && kept > 0 && reports[0]["kept_in_place"] == kept, "{reports}");
        nic.change("true");
        nic.assert_carries_data();
        guest.sh("rmmod vmxnet3");
        wait_until("nothing is kept", || guest.status().count("kept_in_place") == 0);
        guest.power_off();
    }
}
