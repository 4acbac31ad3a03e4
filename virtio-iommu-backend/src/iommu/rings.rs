//! The rings of a split virtqueue, without indirect descriptors or event indexes, which the IOMMU
//! does not offer. virtio-queue's general ways into guest memory cost half as much as a map's ioctl.

use std::num::Wrapping;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_USED_F_NO_NOTIFY};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};

use crate::ram::{self, GuestRam};

/// What is wrong with a queue or with a chain.
pub type Flaw = &'static str;

const NOT_IN_RAM: Flaw = "one of its rings is not in RAM";
/// Both rings start with their flags, their index and their entries.
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

pub struct Rings {
    descriptors: u64,
    pub available: u64,
    used: u64,
    /// A power of two.
    size: u16,
    /// Chains are answered in the order in which they came, so this counts for both rings.
    answered: Wrapping<u16>,
}

impl Rings {
    pub fn of(queue: &Queue) -> Self {
        let (descriptors, available, used) =
            (queue.desc_table(), queue.avail_ring(), queue.used_ring());
        Self { descriptors, available, used, size: queue.size(), answered: Wrapping(0) }
    }

    #[inline(always)]
    fn read_available(&self, ram: &GuestRam, offset: u64) -> Result<u16, Flaw> {
        let place = self.available.wrapping_add(offset);
        ram::read_atomic(ram, place, |it: &AtomicU16| it.load(Acquire)).ok_or(NOT_IN_RAM)
    }

    #[inline(always)]
    fn write_used(&self, ram: &GuestRam, offset: u64, value: u16) -> Result<(), Flaw> {
        let place = self.used.wrapping_add(offset);
        ram::with_atomic(ram, place, |it: &AtomicU16| it.store(value, Release)).ok_or(NOT_IN_RAM)
    }

    fn slot(&self) -> u64 {
        (self.answered.0 & (self.size - 1)).into()
    }

    /// How many chains wait for an answer.
    #[inline(always)]
    pub fn waiting(&self, ram: &GuestRam) -> Result<u16, Flaw> {
        let count = self.read_available(ram, INDEX)?.wrapping_sub(self.answered.0);
        if count <= self.size { Ok(count) } else { Err("it has more chains than descriptors") }
    }

    /// The first descriptor's index, of the chain whose turn it is. One has to be waiting.
    #[inline(always)]
    pub fn head(&self, ram: &GuestRam) -> Result<u16, Flaw> {
        self.read_available(ram, ENTRIES + 2 * self.slot())
    }

    #[inline(always)]
    pub fn descriptor(&self, ram: &GuestRam, index: u16) -> Result<Descriptor, Flaw> {
        let place =
            self.descriptors.wrapping_add(u64::from(index) * size_of::<Descriptor>() as u64);
        match ram::load::<Descriptor>(ram, place).filter(|_| index < self.size) {
            None => Err("a descriptor is outside its table, or not in RAM"),
            Some(it) if it.flags() & VRING_DESC_F_INDIRECT as u16 != 0 => {
                Err("a descriptor is indirect")
            }
            Some(descriptor) => Ok(descriptor),
        }
    }

    /// Gives the chain back, with the number of bytes that were written to it.
    #[inline(always)]
    pub fn finish(&mut self, ram: &GuestRam, head: u16, written: u32) -> Result<(), Flaw> {
        let entry = self.used.wrapping_add(ENTRIES + 8 * self.slot());
        self.answered += 1;
        for (place, value) in [(entry, head.into()), (entry.wrapping_add(4), written)] {
            ram::with_atomic(ram, place, |it: &AtomicU32| it.store(value, Relaxed))
                .ok_or(NOT_IN_RAM)?;
        }
        self.write_used(ram, INDEX, self.answered.0)
    }

    /// After this, a chain that comes without a wanted kick is there to be seen.
    pub fn ask_for_kicks(&self, ram: &GuestRam, wanted: bool) -> Result<(), Flaw> {
        self.write_used(ram, 0, if wanted { 0 } else { VRING_USED_F_NO_NOTIFY as u16 })?;
        fence(SeqCst);
        Ok(())
    }
}
