//! Each part of the DMA API, checked by the device's own reads and writes.

use ringfence_lab::host::EDU;
use ringfence_lab::{Buffer, Direction, Edu, Guest, Launch, PAGE};

fn single_and_page(edu: &Edu) {
    let pages = edu.alloc(4);
    let (phys, size, direction) = (pages + PAGE - 8, PAGE + 16, Direction::FromDevice);
    for command in ["map", "map_page"] {
        let address = edu.run(command, &[phys, size, direction as u64]);
        let buffer = Buffer { phys, address, size, direction };
        let last = phys + size - 8;
        assert!(edu.can_write(&buffer) && edu.write_lands(buffer.aim_at(last), last), "{command}");
        edu.unmap(&buffer);
    }
}

fn sync(edu: &Edu) {
    let buffer = edu.map(edu.alloc(1), PAGE, Direction::BothWays);
    edu.run("poke", &[buffer.phys + 64, 0x1234]);
    edu.run("sync", &[buffer.address + 64, 8, Direction::BothWays as u64]);
    assert_eq!(edu.fetch(buffer.address + 64), 0x1234);
    edu.unmap(&buffer);
}

fn scatter_list(guest: &Guest, edu: &Edu) {
    const COUNT: u64 = 40;
    let (pages, before) = (edu.alloc(2 * COUNT), guest.status());
    edu.run("map_list", &[pages, COUNT, 2 * PAGE]);
    assert!(guest.status().since(&before, "host/exits") <= 1);
    for index in [0, COUNT - 1] {
        assert!(edu.write_lands(edu.run("list_address", &[index]), pages + 2 * index * PAGE));
    }
    edu.run("unmap_list", &[]);
    assert!(guest.status().since(&before, "host/exits") <= 2);
}

/// Its mapping ends with it under every policy.
fn coherent(edu: &Edu, bits: u64) {
    let (address, phys) = (edu.run("coherent", &[]), edu.run("coherent_phys", &[]));
    assert!(address < 1 << bits && edu.write_lands(address, phys));
    edu.run("free_coherent", &[]);
    assert!(!edu.write_lands(address, phys));
}

fn narrow_masks(edu: &Edu) {
    for bits in [32, 24] {
        edu.run("mask", &[bits]);
        let buffer = edu.map_new_page();
        assert!(buffer.address + PAGE <= 1 << bits && edu.can_write(&buffer), "{buffer:x?}");
        edu.unmap(&buffer);
        coherent(edu, bits);
    }
    assert_eq!(edu.try_run("mask", &[20]), None);
}

fn unloading(guest: &Guest, edu: &Edu) {
    guest.sh("(cd /sys/bus/virtio/drivers/ringfence && echo virtio* >unbind) && rmmod ringfence");
    assert!(guest.status().0["guest"].is_null());
    guest.sh("modprobe ringfence");
    assert!(edu.can_write(&edu.map_new_page()));
}

fn whole_api(policy: &str) {
    let guest = Launch::new(policy).device(EDU).boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    let read_only = edu.map(edu.alloc(1), PAGE, Direction::ToDevice);
    assert_eq!(edu.can_write(&read_only), policy == "direct-map");
    edu.unmap(&read_only);

    single_and_page(&edu);
    sync(&edu);
    coherent(&edu, 48);
    scatter_list(&guest, &edu);
    narrow_masks(&edu);
    unloading(&guest, &edu);
    guest.power_off();
}

#[test]
fn direct_map() {
    whole_api("direct-map");
}

#[test]
fn persistent() {
    whole_api("persistent,idle=60min");
}

#[test]
fn shared() {
    whole_api("shared");
}

#[test]
fn single_use() {
    whole_api("single-use");
}
