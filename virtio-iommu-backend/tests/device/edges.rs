//! Ranges at the edges of an AMD host's addresses, against sums that cannot overflow.

use std::collections::BTreeMap;

use proptest::prelude::*;
use ringfence_backend::iommu::wire::{OP_MAP, OP_MAP_RAM, OP_UNMAP, S_OK, T_UNMAP, Unmap};
use ringfence_backend::pci::PciFunction;
use ringfence_rig::driver::{Driver, ENDPOINTS, PAGE, READ, op};
use ringfence_rig::fake_host::{AMD_HOLE, FakeHost, MSI_HOLE};
use ringfence_rig::invariants;

const TOP: u128 = 1 << 64;
const HOLES: [(u128, u128); 3] = [
    (MSI_HOLE as u128, MSI_HOLE as u128 + 0x10_0000),
    (AMD_HOLE.start as u128, AMD_HOLE.end as u128),
    (TOP - PAGE as u128, u128::MAX),
];

fn near_an_edge() -> impl Strategy<Value = u64> {
    let edges = vec![
        0,
        MSI_HOLE,
        MSI_HOLE + 0x10_0000,
        1 << 32,
        AMD_HOLE.start,
        AMD_HOLE.end,
        1 << 48,
        1 << 57,
        1 << 63,
    ];
    (prop::sample::select(edges), -6..6i64)
        .prop_map(|(edge, pages)| edge.wrapping_add_signed(pages * PAGE as i64))
}

fn on_amd(policy: &str, has_extension: bool) -> (Driver, FakeHost) {
    let driver = Driver::without_endpoints(policy);
    let host = driver.plug_into(ENDPOINTS[0], FakeHost::amd());
    driver.start(has_extension);
    has_extension.then(|| driver.hello(!0, 0));
    assert_eq!(driver.attach(1, ENDPOINTS[0]), S_OK);
    (driver, host)
}

fn assert_a_reset_clears(driver: &Driver, host: &FakeHost) {
    invariants::check(&driver.iommu, &driver.ram, [host]);
    driver.pci.reset();
    assert!(host.state.lock().mappings.keys().all(|address| *address < 1 << 32));
}

proptest! {
    #[test]
    fn a_range_is_mapped_whole_if_it_is_free_and_usable_and_else_not_at_all(
        is_batch: bool,
        steps in prop::collection::vec((any::<bool>(), near_an_edge(), 1..8u32), 1..60),
    ) {
        let ((driver, host), mut model) = (on_amd("single-use", is_batch), BTreeMap::<u128, u128>::new());
        for (is_map, address, pages) in steps {
            let size = u64::from(pages) * PAGE;
            let (start, end) = (u128::from(address), u128::from(address) + u128::from(size));
            let status = match (is_batch, is_map) {
                (true, _) => driver.batch(1, &[op(if is_map { OP_MAP } else { OP_UNMAP }, address, pages, 0)]).0,
                (false, true) => driver.map(1, address, size, 0, READ),
                (false, false) => driver.unmap(1, address, size),
            };
            let overlaps = |(from, to): &(u128, u128)| *from < end && start < *to;
            let met = Vec::from_iter(model.clone().into_iter().filter(overlaps));
            if is_map {
                assert_eq!(status == S_OK, met.is_empty() && !HOLES.iter().any(overlaps), "{address:#x}");
                model.extend((status == S_OK).then_some((start, end)));
            } else {
                let splits_none = met.iter().all(|(from, to)| start <= *from && *to <= end);
                assert_eq!(status == S_OK, splits_none && end <= TOP, "{address:#x}");
                model.retain(|from, to| status != S_OK || !overlaps(&(*from, *to)));
            }
            let held = host.state.lock().mappings.clone().into_iter().map(|(from, (size, ..))| (from.into(), u128::from(from + size)));
            assert_eq!(BTreeMap::from_iter(held), model);
        }
        invariants::check(&driver.iommu, &driver.ram, [&host]);
        assert_eq!(driver.send(Unmap { head: T_UNMAP.into(), domain: 1, virt_start: 0, virt_end: u64::MAX, reserved: 0 }), S_OK);
        assert_eq!(host.bytes(), 0);
    }

    #[test]
    fn any_operation_at_an_edge_leaves_the_host_as_status_says(
        policy in prop::sample::select(vec!["direct-map", "persistent", "bounce,granule=2M"]),
        ops in prop::collection::vec((0..8u8, near_an_edge(), prop::sample::select(vec![0, 1, 5, 512, u32::MAX]), near_an_edge()), 1..40),
    ) {
        let (driver, host) = on_amd(policy, true);
        for (kind, address, pages, phys) in ops {
            driver.batch(1, &[op(kind, address, pages, phys)]);
            driver.batch(1, &[op(OP_MAP_RAM, address, pages, 0)]);
            invariants::check(&driver.iommu, &driver.ram, [&host]);
        }
        assert_a_reset_clears(&driver, &host);
    }
}
