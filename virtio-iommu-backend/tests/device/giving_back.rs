//! Memory that the guest gives back, and memory that `direct-map` has to find again.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use proptest::collection::vec;
use proptest::prelude::*;
use ringfence_backend::iommu::wire::{self, S_DEVERR, S_INVAL, S_NOMEM, S_OK};
use ringfence_backend::iommu::{BalloonConfig, IommuConfig, Spare};
use ringfence_rig::driver::{BOTH, Driver, ENDPOINTS, PAGE, RAM, READ, REGION, op};
use ringfence_rig::tenant::{self, Op, POLICIES, Step};
use vm_memory::{Bytes, GuestAddress};

/// The last pages of the first region, and the first of the second.
const FIRST: u64 = REGION - 4 * PAGE;
const PAGES: u32 = 8;

fn frontend(config: IommuConfig) -> Driver {
    let mut driver = Driver::configured(config);
    driver.hosts.push(driver.plug(ENDPOINTS[0], 64));
    driver.start(true);
    driver.hello(!0, wire::HELLO_F_SWITCH);
    assert_eq!(driver.attach(1, ENDPOINTS[0]), S_OK);
    driver
}

fn reporting(policy: &str) -> IommuConfig {
    let balloon = Some(BalloonConfig { free_page_reporting: true, ..Default::default() });
    IommuConfig { policy: policy.parse().unwrap(), balloon, ..Default::default() }
}

/// The status, and the pages that have kept their contents.
fn give_back(driver: &Driver) -> (u8, Vec<u64>) {
    let at = |page| GuestAddress(FIRST + page * PAGE);
    (0..PAGES.into()).for_each(|page| driver.ram.write_obj(1u8, at(page)).unwrap());
    let status = driver.give_back(0, &[(FIRST, PAGES)]).0;
    let is_kept = |page: &u64| driver.ram.read_obj::<u8>(at(*page)).unwrap() == 1;
    (status, (0..PAGES.into()).filter(is_kept).collect())
}

#[test]
fn only_pages_that_no_device_maps_are_freed() {
    let driver = frontend(reporting("persistent"));
    driver.map(1, 0, 2 * PAGE, FIRST + 3 * PAGE, BOTH);
    driver.map(1, REGION, PAGE, FIRST + 7 * PAGE, READ);
    assert_eq!(give_back(&driver), (S_OK, vec![3, 4, 7]));
    driver.unmap(1, 0, 2 * PAGE);
    assert_eq!(give_back(&driver), (S_OK, vec![7]));
    assert_eq!(driver.iommu.status().pinned_frames, 1);
}

#[test]
fn nothing_is_freed_unasked_or_where_all_may_be_pinned() {
    let unasked = frontend(IommuConfig { balloon: None, ..reporting("persistent") });
    let beside_vdpa = frontend(reporting("persistent"));
    beside_vdpa.iommu.keep_all_memory("another device pins it");
    for driver in [unasked, beside_vdpa, frontend(reporting("direct-map"))] {
        assert_eq!(give_back(&driver).1.len(), PAGES as usize);
        assert_eq!({ driver.give_back(0, &[]).1.flags }, 0);
    }
}

#[test]
fn nothing_is_freed_after_a_failed_unmap() {
    let driver = frontend(reporting("persistent"));
    driver.map(1, 0, PAGE, FIRST, BOTH);
    driver.hosts[0].state.lock().fail_unmaps = true;
    driver.unmap(1, 0, PAGE);
    assert_eq!(give_back(&driver), (S_DEVERR, (0..PAGES.into()).collect()));
}

#[test]
fn a_request_is_bounded() {
    let driver = frontend(reporting("persistent"));
    for ranges in [&[(FIRST + 1, 1)][..], &[(FIRST, 1025)], &[(!0xfff, 1)], &[(FIRST, 1); 17]] {
        assert_eq!(driver.give_back(0, ranges).0, S_INVAL, "{ranges:x?}");
    }
    assert_eq!(driver.give_back(u64::MAX, &[(1 << 40, 1024)]).0, S_OK);
    assert_eq!(driver.iommu.status().balloon.unwrap().held_bytes, RAM);
}

#[test]
fn a_balloon_and_direct_map_exclude_each_other() {
    let driver = frontend(reporting("persistent"));
    assert!(driver.iommu.set_balloon(RAM, RAM).is_err());
    driver.iommu.set_balloon(REGION, RAM).unwrap();
    assert_eq!({ driver.give_back(0, &[]).1.balloon_pages }, REGION / PAGE);
    let refusal = driver.iommu.forecast(&"direct-map".parse().unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("the balloon takes 1M"), "{refusal}");
    let refusal = frontend(reporting("direct-map")).iommu.set_balloon(PAGE, RAM).unwrap_err();
    assert!(refusal.to_string().contains("pins all RAM"), "{refusal}");
}

#[test]
fn direct_map_needs_spare_memory_beforehand_and_while_it_pins() {
    let left = Arc::new(AtomicU64::new(REGION));
    let watched = |policy| {
        let left = left.clone();
        let spare = move || Ok(Spare { bytes: left.load(Relaxed), of: "its cgroup".into() });
        IommuConfig { spare_memory: Some(Arc::new(spare)), ..reporting(policy) }
    };
    let (driver, direct_map) = (frontend(watched("persistent")), "direct-map".parse().unwrap());
    let refusal = driver.iommu.forecast(&direct_map).unwrap_err().to_string();
    assert!(refusal.contains("its cgroup has 1M left"), "{refusal}");
    left.store(1 << 30, Relaxed);
    driver.iommu.forecast(&direct_map).unwrap();

    let driver = frontend(watched("direct-map"));
    let slice = |phys| driver.batch(1, &[op(wire::OP_MAP_RAM, 1 << 32, 4, phys)]).0;
    assert_eq!(slice(FIRST), S_OK);
    left.store(0, Relaxed);
    assert_eq!(slice(REGION), S_NOMEM);
    assert_eq!(driver.iommu.status().limits_hit["host_memory"], 1);
}

/// Steps that mostly succeed, on so few pages that they meet.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (page, device) = (216..232u16, 0..2u8);
    let kind =
        prop::sample::select(&[wire::OP_MAP, wire::OP_MAP, wire::OP_UNMAP, wire::OP_MAP_RAM]);
    let op = (kind, 1..4u8, 0..12u8, 1..4u8, page.clone())
        .prop_map(|(kind, access, address, pages, phys)| Op { kind, access, address, pages, phys });
    let start = || {
        vec![
            Step::Plug { device: 0 },
            Step::Start { extension: true },
            Step::Hello { policies: !0, can_switch: true },
            Step::Attach { domain: false, device: 0, bypass: false },
        ]
    };
    let switch = |policy| {
        let steps = [wire::SWITCH_BEGIN, wire::SWITCH_COMMIT]
            .map(|step| Step::Switch { step: step as u8, value: 0 });
        [&[Step::Offer { policy }][..], &steps].concat()
    };
    let some = prop_oneof![
        6 => vec(op, 1..4).prop_map(|ops| vec![Step::Batch { domain: false, ops }]),
        6 => (page, 1..12u8).prop_map(|(page, pages)| vec![Step::GiveBack { page, pages }]),
        1 => (0..POLICIES.len() as u8).prop_map(switch),
        2 => (4..6u8).prop_map(|step| vec![Step::Switch { step, value: 0 }]),
        1 => Just([vec![Step::Reboot], start()].concat()),
        1 => any::<bool>().prop_map(|is_whole| vec![Step::SetRam { is_whole }]),
        1 => device.clone().prop_map(|device| vec![Step::Plug { device }, Step::Attach { domain: false, device, bypass: false }]),
        1 => device.clone().prop_map(|device| vec![Step::Unplug { device }]),
        1 => (device, 0..4u8).prop_map(|(device, successes)| vec![Step::FailCall { device, successes, for_good: true }]),
    ];
    vec(some, 1..30).prop_map(move |all| [start(), all.concat()].concat())
}

proptest! {
    #[test]
    fn no_order_of_steps_replaces_a_pinned_page(policy in 0..POLICIES.len() as u8, steps in steps()) {
        tenant::check(policy, &steps);
    }
}
