//! Descriptor validation, against a driver and a NIC that do anything.

use std::sync::atomic::{AtomicU64, Ordering};

use ringfence_backend::iommu::wire;
use ringfence_backend::pci::PciFunction;
use ringfence_policies::nic::{Buffer, Descriptor, Place, Profile, Queue, Register, Ring, Setup};
use vm_memory::{Bytes, GuestAddress};

use crate::driver::{PAGE, READ};
use crate::fake_nic::Rig;
use crate::invariants::{self, SHADOW_AREA};

pub const ACTIONS: u8 = 20;
pub const TABLE: u64 = 0x20000;
/// I/O page n is granted at this address plus n pages. The first is the ring's.
pub const GRANTED: u64 = 0x40000;
pub const RING: u64 = GRANTED + PAGE;
pub const PAGES: u64 = 8;
const BOTH_WAYS: u64 = wire::GRANT_F_READ | wire::GRANT_F_WRITE;
pub const WHOLE_PAGE: u64 = PAGE << wire::GRANT_END_SHIFT;
pub const REPORTED: u64 = 1 << 27;
pub const DONE: u64 = 1 << 32;

pub fn grant(rig: &Rig, page: u64, state: u64) {
    rig.driver
        .ram
        .write_obj([state, GRANTED + page * PAGE], GuestAddress(TABLE + 16 * page))
        .unwrap();
}

/// Every ring of the profile is the same page, of 8 slots, and every queue is on.
pub fn running(profile: &'static Profile) -> Rig {
    let rig = Rig::new("software", profile);
    assert_eq!(rig.send(wire::OP_GRANT_TABLE, 0, 1, TABLE), wire::S_OK);
    grant(&rig, 1, BOTH_WAYS | wire::GRANT_F_REUSABLE | WHOLE_PAGE);
    for queue in profile.queues {
        if let Place::Ring(ring) = queue.place {
            rig.write(ring.base, PAGE as u32);
            rig.write(ring.length, 128);
        }
        queue.enablers.iter().flatten().for_each(|on| rig.write(on.register, on.bit));
    }
    rig.write(0x280c, 1 << 25 | 2);
    rig
}

fn shadow_of(rig: &Rig, ring: Ring) -> u64 {
    rig.register(ring.base) | rig.register(ring.base + 4) << 32
}

/// The NIC's DMA to a word of its ring. Returns what was there, if the ring is mapped.
pub fn swap_shadow(rig: &Rig, ring: Ring, word: u64, value: u64) -> Option<u64> {
    with_shadow(rig, ring, word, |word| word.swap(value, Ordering::SeqCst))
}

#[allow(unsafe_code)]
fn with_shadow(
    rig: &Rig,
    ring: Ring,
    word: u64,
    access: impl Fn(&AtomicU64) -> u64,
) -> Option<u64> {
    let (host, _) = rig.host.translate(shadow_of(rig, ring) + 8 * word)?;
    // SAFETY: the word is aligned and mapped, only this thread's requests unmap a ring, and the
    // host uses it only atomically.
    Some(access(unsafe { AtomicU64::from_ptr(host as *mut u64) }))
}

/// The first words that the NIC has for a queue.
fn descriptors(rig: &Rig, queue: &Queue) -> [u64; 16] {
    std::array::from_fn(|word| match queue.place {
        Place::Ring(ring) => {
            with_shadow(rig, ring, word as u64, |it| it.load(Ordering::SeqCst)).unwrap_or(0)
        }
        Place::Registers { first, .. } => rig.register(first + 8 * word as u32),
    })
}

/// Even pages may only be read.
fn access_to(page: u64) -> u64 {
    if page.is_multiple_of(2) { wire::GRANT_F_READ } else { BOTH_WAYS }
}

fn apply(rig: &Rig, profile: &Profile, queue: &Queue, (action, index, value): (u8, u64, u64)) {
    let page = 2 + index % (PAGES - 2);
    match (action % ACTIONS, queue.place) {
        (0..3, _) => {
            grant(rig, page, access_to(page) | WHOLE_PAGE | value & wire::GRANT_F_CONTINUES)
        }
        (3, _) => grant(rig, page, value & !BOTH_WAYS | access_to(page)),
        (4..8, _) => {
            rig.driver.ram.write_obj(value, GuestAddress(RING + 8 * (index % 16))).unwrap()
        }
        (8..11, Place::Ring(ring)) => rig.write(ring.tail, (value % 9) as u32),
        (11, Place::Ring(ring)) => {
            swap_shadow(rig, ring, index % 16, value | DONE | 1);
            // Else the relay's thread would collect it, in the middle of a check.
            rig.trapped.read_bar(0, 8, &mut [0; 4]);
        }
        (12, Place::Ring(ring)) => rig.write(ring.base + (index % 16 * 4) as u32, value as u32),
        (11, Place::Registers { doorbell, .. }) => {
            rig.nic.write_bar(0, doorbell.into(), &[0; 4]);
            rig.trapped.read_bar(0, 8, &mut [0; 4]);
        }
        (8..13, Place::Registers { first, .. }) => {
            rig.trapped.write_bar(0, u64::from(first) + index % 4 * 8, &value.to_le_bytes());
        }
        (13, _) => _ = rig.send(wire::OP_REVOKE, value, index as u32, 0),
        (14, _) => rig.trapped.write_bar(index as u8 % 3, value, &vec![0xff; index as usize % 9]),
        (15, _) => rig.trapped.read_bar(0, value, &mut vec![0; index as usize % 9]),
        (16, _) => rig.write((value >> 32) as u32 % 0x20000, value as u32),
        (17, _) => {
            let all = (0..0x6000).step_by(4).filter(|it| {
                matches!((profile.register)(*it), Register::Setting | Register::Reset(_))
            });
            all.cycle()
                .nth(index as usize % 16)
                .into_iter()
                .for_each(|offset| rig.write(offset, value as u32));
        }
        (18, _) => rig.host.state.lock().fail_call = Some(index as u32 % 4),
        _ => rig.trapped.reset(),
    }
}

/// `grants` are those from before the doorbell.
fn assert_granted(rig: &Rig, grants: &[u64], address: u64, Buffer { length, written }: Buffer) {
    let first_page = rig.driver.expected(GRANTED, READ).unwrap().0;
    let starts =
        (address.next_multiple_of(PAGE)..address + u64::from(length)).step_by(PAGE as usize);
    for byte in starts
        .flat_map(|it| [it, it.max(address + 1) - 1])
        .chain([address, address + u64::from(length) - 1])
    {
        let (host, access) = rig.host.translate(byte).expect("a posted buffer is not mapped");
        let state = grants[2 * ((host - first_page) / PAGE) as usize];
        let granted = state & 0xffff..state >> wire::GRANT_END_SHIFT & 0xffff;
        let needed = if written { wire::GRANT_F_WRITE } else { wire::GRANT_F_READ };
        assert!(granted.contains(&(host % PAGE)) && state & needed != 0 && access.write == written);
    }
}

/// Receive buffers are held only to their first byte, because their size depends on a history.
fn assert_new_descriptors_are_granted(
    rig: &Rig,
    profile: &Profile,
    queue: &Queue,
    before: &[u64],
    grants: &[u64],
) {
    let setup = Setup { read: &|offset| rig.register(offset) as u32, notes: Default::default() };
    let (Ok(format), Place::Ring(_)) = ((profile.format)(queue, &setup), queue.place) else {
        return;
    };
    let (after, words) = (descriptors(rig, queue), format.layout.words);
    for (new, _) in
        after.chunks(words).zip(before.chunks(words)).filter(|(new, old)| new != old && new[0] != 0)
    {
        let mut descriptor = Descriptor::default();
        descriptor[..words].copy_from_slice(new);
        let buffers =
            (format.layout.buffers)(&mut descriptor, format.room.map(|it| it.min(1))).unwrap();
        for (address, buffer) in new.iter().zip(buffers) {
            buffer
                .filter(|it| it.length > 0)
                .into_iter()
                .for_each(|it| assert_granted(rig, grants, *address, it));
        }
    }
}

fn assert_nothing_else_aims_dma(rig: &Rig, profile: &Profile) {
    let registers = rig.nic.registers.lock().clone();
    for (offset, value) in registers {
        let offset = offset as u32;
        let is_of = |queue: &Queue| match queue.place {
            Place::Ring(ring) if [ring.base, ring.base + 4].contains(&offset) => {
                assert!(SHADOW_AREA.contains(&shadow_of(rig, ring)));
                true
            }
            Place::Ring(ring) => [ring.length, ring.head, ring.tail].contains(&offset),
            Place::Registers { first, doorbell } => (first..=doorbell).contains(&offset),
        };
        let is_allowed = match (profile.register)(offset) {
            Register::Zero => value == 0,
            Register::Closed => {
                profile.direct_pages.contains(&(offset & !0xfff))
                    || profile.queues.iter().any(is_of)
            }
            _ => true,
        };
        assert!(is_allowed, "{value:#x} reached {offset:#x}");
    }
    for (address, (_, host, given)) in &rig.host.state.lock().mappings {
        let is_page =
            |page: &u64| rig.driver.expected(GRANTED + page * PAGE, READ).unwrap().0 == *host;
        let granted = (1..PAGES).find(is_page).is_some_and(|page| !given.write || page % 2 == 1);
        assert!(granted || SHADOW_AREA.contains(address));
    }
}

/// A step is an action, an index that also picks the queue, and a value.
pub fn check(profile: &'static Profile, steps: &[(u8, u8, u64)]) {
    let rig = running(profile);
    for &(action, index, value) in steps {
        let queue = &profile.queues[usize::from(index >> 6) % profile.queues.len()];
        let grants: [u64; 2 * PAGES as usize] =
            rig.driver.ram.read_obj(GuestAddress(TABLE)).unwrap();
        let before = descriptors(&rig, queue);
        apply(&rig, profile, queue, (action, index.into(), value));
        if (8..11).contains(&(action % ACTIONS)) {
            assert_new_descriptors_are_granted(&rig, profile, queue, &before, &grants);
        }
        assert_nothing_else_aims_dma(&rig, profile);
        invariants::check(&rig.driver.iommu, &rig.driver.ram, [&rig.host]);
    }
    rig.host.state.lock().fail_call = None;
    if rig.send(wire::OP_GRANT_TABLE, 0, 0, 0) != wire::S_OK {
        assert_eq!(rig.driver.iommu.status().policy_in_force, None, "only a halt excuses that");
        rig.driver.pci.reset();
    }
    assert_eq!([rig.host.bytes(), rig.driver.iommu.status().pinned_bytes], [0, 0]);
}
