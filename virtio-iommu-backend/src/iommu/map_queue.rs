//! One vCPU's queue of maps in guest RAM, and the credit on which it may fill it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ringfence_policies::nic::Role;
use ringfence_policies::{PAGE_SIZE, Trapping};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use zerocopy::{FromZeros, IntoBytes};

use super::{Refusal, wire};
use crate::ram::GuestRam;

/// The kinds of access that a map may have if it waits for a doorbell.
pub fn queued_access(trapping: Option<Trapping>) -> u32 {
    let bit = |role, bit| if trapping.is_some_and(|it| it.orders(role)) { bit } else { 0 };
    bit(Role::Transmit, wire::MAP_F_READ) | bit(Role::Receive, wire::MAP_F_WRITE)
}

pub struct MapQueue {
    phys: u64,
    /// These three count since the start, and wrap.
    wanted: [u32; 2],
    consumed: u32,
    credit: u32,
    /// Pages of credit that no map has used yet.
    pub unspent: u32,
}

impl MapQueue {
    pub fn new(ram: &GuestRam, phys: u64) -> Result<Self, Refusal> {
        match phys % PAGE_SIZE == 0 && ram.check_range(GuestAddress(phys), PAGE_SIZE as usize) {
            true => Ok(Self { phys, wanted: [0; 2], consumed: 0, credit: 0, unspent: 0 }),
            false => Err(Refusal::Invalid("a map queue is not a page of RAM")),
        }
    }

    fn at(&self, offset: usize) -> GuestAddress {
        GuestAddress(self.phys + offset as u64)
    }

    /// Copies out what is queued, which is at most one queue's worth.
    pub fn take(&mut self, ram: &GuestRam) -> Result<Vec<wire::Op>, Refusal> {
        let produced = ram.load(self.at(offset_of!(wire::MapQueue, produced)), Acquire);
        let produced = produced.unwrap_or(self.consumed);
        let first = std::mem::replace(&mut self.consumed, produced);
        let count = produced.wrapping_sub(first) as usize;
        if count > wire::MAP_QUEUE_OPS {
            return Err(Refusal::Invalid("a map queue has overflowed"));
        }
        let mut ops = vec![wire::Op::new_zeroed(); count];
        for (index, op) in (first as usize..).zip(&mut ops) {
            let slot = index % wire::MAP_QUEUE_OPS;
            let place = self.at(size_of::<wire::MapQueue>() + slot * size_of::<wire::Op>());
            // If the page has left RAM, the zeros are refused.
            let _ = ram.read_slice(op.as_mut_bytes(), place);
        }
        Ok(ops)
    }

    /// When it returns, a map of another access is either there to take, or followed by a request.
    pub fn allow(&self, ram: &GuestRam, access: u32) {
        // If the page has left RAM, nobody is there to read it.
        let _ = ram.store(access, self.at(offset_of!(wire::MapQueue, access)), SeqCst);
        std::sync::atomic::fence(SeqCst);
    }

    /// The buffers that have needed a map since the last call: to be read, and to be written.
    pub fn take_wanted(&mut self, ram: &GuestRam) -> [u64; 2] {
        [0, 1].map(|index| {
            let place = self.at(offset_of!(wire::MapQueue, wanted) + index * size_of::<u32>());
            let now = ram.load(place, Relaxed).unwrap_or(self.wanted[index]);
            now.wrapping_sub(std::mem::replace(&mut self.wanted[index], now)).into()
        })
    }

    /// Frees the slots that were taken, and adds to the credit.
    pub fn answer(&mut self, ram: &GuestRam, pages: u32) {
        self.unspent += pages;
        self.credit = self.credit.wrapping_add(pages);
        for (offset, value) in [
            (offset_of!(wire::MapQueue, consumed), self.consumed),
            (offset_of!(wire::MapQueue, credit), self.credit),
        ] {
            // If the page has left RAM, nobody is there to read it.
            let _ = ram.store(value, self.at(offset), Release);
        }
    }
}
