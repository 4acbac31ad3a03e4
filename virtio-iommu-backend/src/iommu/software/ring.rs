//! A ring of the guest, and the shadow of it that the NIC reads. A slot has the same index in both.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ringfence_policies::PAGE_SIZE;
use ringfence_policies::nic::{Descriptor, Format, Ring};
use vm_memory::{MmapRegion, VolatileMemory};

use super::grants::Claim;
use super::loans::{Lender, Return};
use super::posted::Posted;
use super::reason::{Reason, Rejected};
use crate::host_iommu::Access;
use crate::iommu::container::Load;
use crate::iommu::{Refusal, wire};
use crate::ram;

/// 4096 descriptors of the largest format.
pub const MAX_LENGTH: u32 = 128 << 10;
const LENGTH_UNIT: u32 = 128;

pub struct ShadowRing {
    pub format: Format,
    guest: Claim,
    shadow: MmapRegion,
    shadow_address: u64,
    slots: usize,
    /// The slot of the oldest descriptor that is posted.
    head: usize,
    /// Each with whether the NIC will mark it done.
    posted: VecDeque<(Posted, bool)>,
    last_done: Option<Descriptor>,
}

impl ShadowRing {
    pub fn open(
        base: u64,
        length: u32,
        format: Format,
        shadow_address: u64,
        lender: &mut Lender,
    ) -> Result<Self, Reason> {
        if length == 0
            || length > MAX_LENGTH
            || !length.is_multiple_of(LENGTH_UNIT)
            || !base.is_multiple_of(16)
        {
            return Err(Reason::Malformed("the ring is misaligned, empty, or over 128 KiB"));
        }
        let shadow = MmapRegion::new(u64::from(length).next_multiple_of(PAGE_SIZE) as usize)
            .map_err(|error| Reason::Unmappable(Refusal::Host(std::io::Error::other(error))))?;
        let needs = wire::GRANT_F_READ | wire::GRANT_F_WRITE;
        let guest = lender.memory.grants.claim(lender.ram, base, length.into(), needs)?;

        let map = |lender: &mut Lender| {
            let memory = shadow.as_volatile_slice();
            lender.container.map_piece(shadow_address, memory, Access::READ_WRITE, lender.ledger)
        };
        let result = map(lender).or_else(|_| {
            lender.memory.pages.evict(0, lender.container, lender.ledger)?;
            map(lender)
        });
        if let Err(reason) = lender.checked(result) {
            lender.memory.grants.release(lender.ram, guest, false);
            return Err(reason);
        }
        let (slots, posted) = (length as usize / (8 * format.layout.words), VecDeque::new());
        Ok(Self { format, guest, shadow, shadow_address, slots, head: 0, posted, last_done: None })
    }

    /// Of a word in either ring.
    fn offset(&self, slot: usize, word: usize) -> usize {
        8 * (slot * self.format.layout.words + word)
    }

    fn guest_word(&self, slot: usize, word: usize) -> u64 {
        self.guest.phys + self.offset(slot, word) as u64
    }

    fn read_shadow(&self, slot: usize, word: usize) -> u64 {
        let word = self.shadow.get_atomic_ref::<AtomicU64>(self.offset(slot, word));
        word.map_or(0, |word| word.load(Acquire))
    }

    fn write_shadow(&self, slot: usize, descriptor: &Descriptor) {
        for (word, value) in descriptor[..self.format.layout.words].iter().enumerate() {
            // Slots lie within the shadow.
            if let Ok(word) = self.shadow.get_atomic_ref::<AtomicU64>(self.offset(slot, word)) {
                word.store(*value, Release);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    fn end_slot(&self) -> usize {
        (self.head + self.posted.len()) % self.slots
    }

    /// What the NIC's tail register has to hold.
    pub fn tail(&self) -> u32 {
        self.offset(self.end_slot(), 0) as u32 / Ring::STEP
    }

    /// Copies and checks the descriptors up to the guest's new tail, or to the first bad one.
    pub fn post(&mut self, tail: u32, lender: &mut Lender) -> Result<(), Rejected> {
        let (bytes, size) = (tail as usize * Ring::STEP as usize, self.offset(1, 0));
        let count = (bytes / size + self.slots - self.end_slot()) % self.slots;
        if bytes % size != 0
            || bytes / size >= self.slots
            || self.posted.len() + count >= self.slots
        {
            let why = "the tail lies outside the ring, or among the posted descriptors";
            return Err(Reason::Malformed(why).at(self.guest.address));
        }
        for _ in 0..count {
            let (slot, mut descriptor) = (self.end_slot(), Descriptor::default());
            for (word, value) in descriptor[..self.format.layout.words].iter_mut().enumerate() {
                let place = self.guest_word(slot, word);
                *value = ram::read_atomic(lender.ram, place, |it: &AtomicU64| it.load(Relaxed))
                    .unwrap_or(0);
            }
            let posted = Posted::check(&mut descriptor, &self.format, lender)?;
            self.write_shadow(slot, &descriptor);
            self.posted.push_back((posted, (self.format.layout.is_reported)(&descriptor)));
        }
        Ok(())
    }

    /// Gives the guest what the NIC has completed. Returns whether there was anything.
    pub fn collect(&mut self, lender: &mut Lender) -> bool {
        let (layout, before) = (self.format.layout, self.posted.len());
        while let Some(earlier) = self.posted.iter().position(|(_, reported)| *reported) {
            let slot = (self.head + earlier) % self.slots;
            let status = self.read_shadow(slot, layout.status_word);
            if !(layout.is_done)(status) {
                break;
            }
            let mut done = Descriptor::default();
            (0..layout.words).for_each(|word| done[word] = self.read_shadow(slot, word));
            done[layout.status_word] = status;

            // Grants first: a driver that sees the completion must find them free.
            (0..earlier).for_each(|_| self.retire(lender, |_| Return::Used));
            let last_done = self.last_done.replace(done);
            self.retire(lender, |word| match (layout.is_taken)(word, &done, last_done.as_ref()) {
                true => Return::Used,
                false => Return::Unused,
            });
            let others = (0..layout.words).filter(|word| *word != layout.status_word);
            for word in others.filter(|_| layout.returns_all).chain([layout.status_word]) {
                // The ring was in RAM when it was claimed, and is closed before RAM shrinks.
                let place = self.guest_word(slot, word);
                ram::with_atomic(lender.ram, place, |it: &AtomicU64| it.store(done[word], Release));
            }
        }
        self.posted.len() < before
    }

    /// A NIC that comes back to the slot, whatever made it, finds no address there.
    fn retire(&mut self, lender: &mut Lender, outcome_of_word: impl Fn(usize) -> Return) {
        if let Some((posted, _)) = self.posted.pop_front() {
            self.write_shadow(self.head, &Descriptor::default());
            self.head = (self.head + 1) % self.slots;
            posted.end(lender, outcome_of_word);
        }
    }

    /// The address of the ring or of a posted buffer, if it lies in these I/O addresses.
    pub fn in_use_within(&self, range: (u64, u64)) -> Option<u64> {
        let mut buffers = self.posted.iter().filter_map(|(posted, _)| posted.buffer_within(range));
        buffers.next().or(self.guest.overlaps(range).then_some(self.guest.address))
    }

    pub fn close(mut self, lender: &mut Lender, outcome: Return) {
        while !self.posted.is_empty() {
            self.retire(lender, |_| outcome);
        }
        lender.memory.grants.release(lender.ram, self.guest, false);
        let (first, bytes) = (self.shadow_address, self.shadow.size() as u64);
        let load = Load { mappings: 1, bytes };
        let result = lender.container.unmap(first, first + bytes - 1, load, lender.ledger);
        let _ = lender.checked(result);
    }
}
