//! Descriptor validation, against a guest and a NIC that do anything.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use ringfence_backend::iommu::status::Cause;
use ringfence_backend::iommu::wire;
use ringfence_backend::pci::{Irq, PciFunction, new_eventfd};
use ringfence_policies::nic::{PROFILES, Place, Profile, Ring};
use vm_memory::{Bytes, GuestAddress};

use crate::driver::{PAGE, READ};
use crate::fake_nic::Rig;

const TABLE: u64 = 0x20000;
/// I/O page n is granted at this address plus n pages. The first is the ring's.
const GRANTED: u64 = 0x40000;
const RING: u64 = GRANTED + PAGE;
const PAGES: u64 = 8;
const BOTH_WAYS: u64 = wire::GRANT_F_READ | wire::GRANT_F_WRITE;
const WHOLE_PAGE: u64 = PAGE << wire::GRANT_END_SHIFT;
const REPORTED: u64 = 1 << 27;
const DONE: u64 = 1 << 32;

fn grant(rig: &Rig, page: u64, state: u64) {
    rig.driver
        .ram
        .write_obj([state, GRANTED + page * PAGE], GuestAddress(TABLE + 16 * page))
        .unwrap();
}

/// Every ring of the profile is the same page, of 8 slots, and every queue is on.
fn running(profile: &'static Profile) -> Rig {
    let rig = Rig::new("software", profile);
    assert_eq!(rig.send(wire::OP_GRANT_TABLE, 0, 1, TABLE), wire::S_OK);
    grant(&rig, 1, BOTH_WAYS | wire::GRANT_F_REUSABLE | WHOLE_PAGE);
    for queue in profile.queues {
        if let Place::Ring(ring) = queue.place {
            rig.write(ring.base, PAGE as u32);
            rig.write(ring.length, 128);
        }
        queue.switches.iter().flatten().for_each(|on| rig.write(on.register, on.bit));
    }
    rig.write(0x280c, 1 << 25 | 2);
    rig
}

fn shadow_of(rig: &Rig, ring: Ring) -> u64 {
    rig.register(ring.base) | rig.register(ring.base + 4) << 32
}

/// The NIC's DMA to a word of its ring. Returns what was there, if the ring is mapped.
#[allow(unsafe_code)]
fn swap_shadow(rig: &Rig, ring: Ring, word: u64, value: u64) -> Option<u64> {
    let (host, _) = rig.host.translate(shadow_of(rig, ring) + 8 * word)?;
    // SAFETY: the word is aligned and mapped, only this thread's requests unmap a ring, and the
    // host uses it only atomically.
    Some(unsafe { AtomicU64::from_ptr(host as *mut u64) }.swap(value, Ordering::SeqCst))
}

fn transmit_ring(profile: &Profile) -> Ring {
    let Place::Ring(ring) = profile.queues[1].place else { unreachable!() };
    ring
}

fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::yield_now();
    }
}

#[test]
fn a_completion_is_back_before_its_interrupt_and_also_without_one() {
    let (rig, ring) = (running(PROFILES[0]), transmit_ring(PROFILES[0]));
    let interrupt = new_eventfd().unwrap();
    rig.trapped.connect_irqs(Irq::MsiX, 0, vec![interrupt.try_clone().unwrap()]).unwrap();
    let read = |phys| rig.driver.ram.load::<u64>(GuestAddress(phys), Ordering::SeqCst).unwrap();
    for (slot, interrupts) in [(0, true), (1, false)] {
        let status = RING + 16 * slot + 8;
        grant(&rig, 2, wire::GRANT_F_READ | WHOLE_PAGE);
        // The driver's own mark must not count.
        rig.driver
            .ram
            .write_obj([2 * PAGE, REPORTED | DONE | 64], GuestAddress(status - 8))
            .unwrap();
        rig.write(ring.tail, slot as u32 + 1);
        rig.driver.ram.write_obj(0u64, GuestAddress(status)).unwrap();
        assert_ne!(read(TABLE + 32) & wire::GRANT_F_POSTED, 0);
        let address = swap_shadow(&rig, ring, 2 * slot, 0).unwrap();
        assert_eq!(rig.host.translate(address), rig.driver.expected(GRANTED + 2 * PAGE, READ));

        assert_eq!(swap_shadow(&rig, ring, 2 * slot + 1, DONE), Some(REPORTED | 64));
        if interrupts {
            rig.nic.triggers.lock()[0].write(1).unwrap();
        }
        wait_until(|| if interrupts { interrupt.read().is_ok() } else { read(status) != 0 });
        assert_eq!([read(status), read(TABLE + 32) & wire::GRANT_F_POSTED], [DONE, 0]);
    }
}

#[test]
fn a_descriptor_cannot_run_on_into_the_next_buffer() {
    for (continues, cause) in [(0, Some(Cause::PastGrant)), (wire::GRANT_F_CONTINUES, None)] {
        let (rig, ring) = (running(PROFILES[0]), transmit_ring(PROFILES[0]));
        grant(&rig, 2, wire::GRANT_F_READ | WHOLE_PAGE | continues);
        grant(&rig, 3, wire::GRANT_F_READ | WHOLE_PAGE);
        rig.driver.ram.write_obj([2 * PAGE, PAGE + 1], GuestAddress(RING)).unwrap();
        rig.write(ring.tail, 1);
        assert_eq!(rig.driver.iommu.status().rejections.first().map(|it| it.cause), cause);
        assert_eq!(rig.register(ring.tail), u64::from(cause.is_none()));
    }
}

#[test]
fn the_guest_cannot_map_anything_itself() {
    let rig = running(PROFILES[0]);
    assert_eq!(rig.send(wire::OP_MAP, PAGE, 1, 0), wire::S_UNSUPP);
    assert_eq!(rig.driver.map(7, PAGE, PAGE, 0, READ), wire::S_UNSUPP);
    assert_eq!(rig.send(wire::OP_GRANT_TABLE, 0, u32::MAX, 0), wire::S_INVAL);
}

fn word() -> impl Strategy<Value = u64> {
    let address = (0..=PAGES, 0..4u64).prop_map(|(page, offset)| page * PAGE + 1024 * offset);
    prop_oneof![4 => address, 2 => 0..9u64, 1 => (0..PAGE).prop_map(|it| it | REPORTED), 1 => any::<u64>()]
}

proptest! {
    #[test]
    fn whatever_both_do_the_nic_reaches_only_granted_pages_and_its_shadows(
        profile in 0..PROFILES.len(),
        steps in prop::collection::vec((0..16u8, 0..64u64, word()), 0..200),
    ) {
        let (profile, rig) = (PROFILES[profile], running(PROFILES[profile]));
        // Even pages may only be read.
        let access = |page: u64| if page % 2 == 0 { wire::GRANT_F_READ } else { BOTH_WAYS };
        for (action, index, value) in steps {
            let queue = &profile.queues[index as usize % 2 % profile.queues.len()];
            let page = 2 + index % (PAGES - 2);
            match (action, queue.place) {
                (0..3, _) => grant(&rig, page, access(page) | WHOLE_PAGE | value & wire::GRANT_F_CONTINUES),
                (3, _) => grant(&rig, page, value & !BOTH_WAYS | access(page)),
                (4..8, _) => rig.driver.ram.write_obj(value, GuestAddress(RING + 8 * (index % 16))).unwrap(),
                (8..11, Place::Ring(ring)) => rig.write(ring.tail, (value % 9) as u32),
                (11, Place::Ring(ring)) => _ = swap_shadow(&rig, ring, index % 16, value | DONE | 1),
                (12, Place::Ring(ring)) => rig.write(ring.base + (index / 2 * 4) as u32, value as u32),
                (8..13, Place::Registers { first, .. }) => {
                    rig.trapped.write_bar(0, u64::from(first) + index % 4 * 8, &value.to_le_bytes());
                }
                (13, _) => _ = rig.send(wire::OP_REVOKE, value, index as u32, 0),
                (14, _) => rig.trapped.write_bar(index as u8 % 3, value, &vec![0xff; index as usize % 9]),
                _ => rig.trapped.read_bar(0, value, &mut vec![0; index as usize % 9]),
            }
            let rings = profile.queues.iter().filter_map(|queue| match queue.place {
                Place::Ring(ring) => Some(shadow_of(&rig, ring)),
                Place::Registers { .. } => None,
            });
            let shadows: Vec<_> = rings.collect();
            for (address, (_, host, given)) in &rig.host.state.lock().mappings {
                let is_page = |page: &u64| rig.driver.expected(GRANTED + page * PAGE, READ).unwrap().0 == *host;
                let granted = (1..PAGES).find(is_page).is_some_and(|page| !given.write || page % 2 == 1);
                prop_assert!(granted || shadows.contains(address));
            }
        }
        prop_assert_eq!(rig.send(wire::OP_GRANT_TABLE, 0, 0, 0), wire::S_OK);
        prop_assert_eq!([rig.host.bytes(), rig.driver.iommu.status().pinned_bytes], [0, 0]);
    }
}
