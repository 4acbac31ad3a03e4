//! Kernels, memory and interrupts.

use ringfence_lab::host::{EDU, IGB, WIDE};
use ringfence_lab::{Edu, Launch, Nic, wait_until};

#[test]
fn ram_above_4_gib_serves_wide_and_narrow_devices() {
    let guest =
        Launch::new("persistent").set("--memory", "size=5G").device(EDU).boot("ringfence edu");
    assert!(guest.number("awk '/MemTotal/ { print $2 }' /proc/meminfo") > 4 << 20);
    let edu = Edu::of(&guest, EDU);
    for bits in [48, 32] {
        edu.run("mask", &[bits]);
        let buffer = edu.map_new_page();
        assert!(buffer.phys >= 1 << 32 && buffer.address < 1 << bits, "{buffer:x?}");
        assert!(edu.can_write(&buffer));
    }
    guest.power_off();
}

#[test]
fn msix_vectors_above_16_are_delivered() {
    // The device's driver is built in, and would spin on a device whose DMA waits for the frontend.
    let guest = Launch::new("direct-map").device(WIDE).boot("ringfence");
    let address = guest.sysfs(WIDE).rsplit('/').next().unwrap().to_owned();
    // The transmit queue of port 10.
    let count = format!("awk '/{address} +23-edge/ {{ print $2 }}' /proc/interrupts");
    guest.sh("until [ -e /dev/vport*p10 ]; do sleep 0.1; done");
    let before = guest.number(&count);
    wait_until("the vector fires", || {
        guest.number(&format!("echo text 2>/dev/null >$(ls /dev/vport*p10); {count}")) > before
    });
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn a_nic_works_on_small_host_pages() {
        let launch = Launch::new("persistent").set("--memory", "size=512M,thp=off");
        let guest = launch.device(IGB).boot("ringfence igb");
        let nic = Nic::up(&guest, IGB);
        nic.assert_carries_data();
        guest.power_off();
    }
}
