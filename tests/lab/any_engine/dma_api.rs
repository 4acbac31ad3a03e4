//! Each part of the DMA API, checked by the device's own reads and writes.

use ringfence_lab::host::EDU;
use ringfence_lab::{Buffer, Direction, Edu, Guest, Launch, MIB, PAGE};
use ringfence_policies::POLICIES;

use super::fault_matrix::patient;

fn single_and_page(edu: &Edu) {
    let pages = edu.alloc(512);
    for (command, size) in [("map", PAGE + 16), ("map_page", MIB + 16)] {
        let (phys, direction) = (pages + PAGE - 8, Direction::FromDevice);
        let last = phys + size - 8;
        let transfer = || {
            let address = edu.run(command, &[phys, size, direction as u64]);
            let buffer = Buffer { phys, address, size, direction };
            [phys, last].into_iter().for_each(|at| _ = edu.run("zero", &[buffer.aim_at(at)]));
            edu.unmap(&buffer);
        };
        assert!(edu.changes(phys, || assert!(edu.changes(last, transfer))), "{command}");
    }
}

fn sync(edu: &Edu) {
    let whole = edu.map(edu.alloc(1), PAGE, Direction::BothWays);
    let part = whole.part(64, 8);
    edu.on_whole("for_cpu", &part);
    edu.run("poke", &[part.phys, 0x1234]);
    edu.on_whole("for_device", &part);
    assert_eq!(edu.fetch(part.address), 0x1234);
    edu.on_whole("for_device", &part);
    edu.run("zero", &[part.address]);
    edu.on_whole("for_cpu", &part);
    assert_eq!(edu.run("peek", &[part.phys]), 0);
    edu.unmap(&whole);
}

fn scatter_list(guest: &Guest, edu: &Edu, is_copied: bool) {
    const COUNT: u64 = 40;
    let pages = edu.alloc(2 * COUNT);
    if is_copied {
        // The pools grow a chunk at a time.
        edu.run("map_list", &[pages, COUNT, 2 * PAGE]);
        edu.run("unmap_list", &[]);
    }
    for index in [0, COUNT - 1] {
        assert!(edu.changes(pages + 2 * index * PAGE, || {
            let before = guest.status();
            edu.run("map_list", &[pages, COUNT, 2 * PAGE]);
            assert!(guest.status().requests_since(&before) <= 1);
            edu.run("zero", &[edu.run("list_address", &[index])]);
            edu.run("unmap_list", &[]);
            assert!(guest.status().requests_since(&before) <= 2);
        }));
    }
}

/// Whether a write to a new page that is mapped in this direction arrives, and at which address.
fn new_page(edu: &Edu, direction: Direction) -> (bool, u64) {
    let (phys, mut address) = (edu.alloc(1), 0);
    (edu.changes(phys, || address = edu.receive(phys, PAGE, direction, 0).address), address)
}

/// Coherent memory's mapping ends with it under every policy.
fn coherent(edu: &Edu, bits: u64) {
    let (address, phys) = (edu.run("coherent", &[]), edu.run("coherent_phys", &[]));
    assert!(address < 1 << bits && edu.write_lands(address, phys));
    edu.run("free_coherent", &[]);
    assert!(!edu.write_lands(address, phys));
}

fn narrow_masks(edu: &Edu) {
    for bits in [32, 24] {
        edu.run("mask", &[bits]);
        let (arrived, address) = new_page(edu, Direction::FromDevice);
        assert!(arrived && address + PAGE <= 1 << bits, "{address:#x}");
        coherent(edu, bits);
    }
    assert_eq!(edu.try_run("mask", &[20]), None);
}

fn unloading(guest: &Guest, edu: &Edu) {
    guest.unload_frontend();
    assert!(guest.status().0["guest"].is_null());
    guest.sh("modprobe ringfence");
    assert!(new_page(edu, Direction::FromDevice).0);
}

fn whole_api(guest: &Guest, policy: &str) {
    guest.switch_to(policy);
    let edu = Edu::of(guest, EDU);
    assert_eq!(new_page(&edu, Direction::ToDevice).0, policy == "direct-map");

    single_and_page(&edu);
    sync(&edu);
    coherent(&edu, 48);
    scatter_list(guest, &edu, policy.contains("copy=all"));
    narrow_masks(&edu);
    unloading(guest, &edu);
}

/// The frontend is loaded anew under each, so each is also tested as the one that it starts with.
/// These two keep a buffer's bytes apart from its page.
const BY_BYTES: [&str; 2] = ["software", "bounce,copy=all"];

fn whole_api_under<'a>(policies: impl Iterator<Item = &'a str>) {
    let guest = Launch::new("software").device(EDU).boot("ringfence edu");
    policies.for_each(|policy| whole_api(&guest, &patient(policy)));
    guest.power_off();
}

#[test]
fn under_the_policies_that_go_by_bytes() {
    whole_api_under(BY_BYTES.into_iter());
}

mod long {
    use super::*;

    #[test]
    fn under_every_other_policy() {
        whole_api_under(
            POLICIES.iter().rev().map(|it| it.name).filter(|it| !BY_BYTES.contains(it)),
        );
    }
}
