//! A host with 39 address bits and 1024 mappings for each container.

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{Edu, Launch, Nic};

use crate::bad_input::assert_refused;
use crate::preparing::check;

#[test]
fn at_the_entry_limit_maps_fail_and_traffic_recovers() {
    let guest = Launch::new("persistent").device(IGB).device(EDU).boot("ringfence igb edu");
    let (edu, nic) = (Edu::of(&guest, EDU), Nic::up(&guest, IGB));
    // Credit for doorbell-ordered maps holds back up to a quarter.
    for (policy, fit) in
        [("persistent", 1024..=1024), ("single-use,invalidation=deferred", 768..=1024)]
    {
        guest.switch_to(policy);
        for _ in 0..2 {
            // Fresh pages fit only once the last round's have left the cache or the queue.
            for pages in [1024, 1] {
                let held = edu.run("hold", &[edu.alloc(pages), pages]);
                assert!(fit.contains(&held), "{policy}: {held} pages are mapped");
            }
            edu.run("release", &[]);
        }
        let buffer = edu.map_new_page();
        assert!(edu.can_write(&buffer));
        edu.unmap(&buffer);
        assert!(guest.process.errors().contains("dma_entry_limit"));

        // A ring that cannot be filled, and then one that can.
        let before = guest.status();
        guest.sh(&format!("ethtool -G {} rx 2048", nic.interface));
        assert!(guest.status().since(&before, "guest/failures") > 0);
        guest.sh(&format!("ethtool -G {} rx 256", nic.interface));
        Nic::up(&guest, IGB).assert_carries_data();
    }
    let report = host::ringfence("host check").1;
    assert!(check(&report, "mapping limit").starts_with("warning echo 65535"), "{report}");
    guest.power_off();
}

#[test]
fn the_stock_driver_keeps_within_the_hosts_addresses() {
    let guest =
        Launch::new("single-use").cmdline("iommu.forcedac=1").device(EDU).boot("virtio_iommu edu");
    let edu = Edu::of(&guest, EDU);
    let buffer = edu.map_new_page();
    assert!((1 << 32..1 << 39).contains(&buffer.address) && edu.can_write(&buffer), "{buffer:x?}");
    guest.power_off();
}

#[test]
fn the_kmalloc_allocator_is_refused_with_the_reason() {
    let launch = Launch::new("single-use,allocator=kmalloc").device(EDU);
    assert_refused(&launch, &[], ["the host IOMMU has 39", "allocator=magazines"]);
}

#[test]
fn exact_requests() {
    crate::bare_metal::run_group("narrow");
}
