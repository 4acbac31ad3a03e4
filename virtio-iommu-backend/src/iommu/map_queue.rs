//! One vCPU's queue of maps in guest RAM, and the credit on which it may fill it.

use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ringfence_policies::nic::Role;
use ringfence_policies::{PAGE_SIZE, Trapping};
use zerocopy::{FromZeros, IntoBytes};

use super::{Refusal, wire};
use crate::ram::{self, GuestRam};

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
        match phys.is_multiple_of(PAGE_SIZE) && ram::contains(ram, phys, PAGE_SIZE as usize) {
            true => Ok(Self { phys, wanted: [0; 2], consumed: 0, credit: 0, unspent: 0 }),
            false => Err(Refusal::Invalid("a map queue is not a page of RAM")),
        }
    }

    /// `None` if the page has left RAM, and then nobody is there to read it.
    fn with_word<T>(
        &self,
        ram: &GuestRam,
        offset: usize,
        work: impl FnOnce(&AtomicU32) -> T,
    ) -> Option<T> {
        ram::with_atomic(ram, self.phys + offset as u64, work)
    }

    /// Copies out what is queued, which is at most one queue's worth.
    pub fn take(&mut self, ram: &GuestRam) -> Result<Vec<wire::Op>, Refusal> {
        let produced =
            self.with_word(ram, offset_of!(wire::MapQueue, produced), |it| it.load(Acquire));
        let produced = produced.unwrap_or(self.consumed);
        let first = std::mem::replace(&mut self.consumed, produced);
        let count = produced.wrapping_sub(first) as usize;
        if count > wire::MAP_QUEUE_OPS {
            return Err(Refusal::Invalid("a map queue has overflowed"));
        }
        let mut ops = vec![wire::Op::new_zeroed(); count];
        for (index, op) in (first as usize..).zip(&mut ops) {
            let slot = index % wire::MAP_QUEUE_OPS;
            let place = size_of::<wire::MapQueue>() + slot * size_of::<wire::Op>();
            // If the page has left RAM, the zeros are refused.
            let _ = ram::read(ram, self.phys + place as u64, op.as_mut_bytes());
        }
        Ok(ops)
    }

    /// When it returns, a map of another access is either there to take, or followed by a request.
    pub fn allow(&self, ram: &GuestRam, access: u32) {
        self.with_word(ram, offset_of!(wire::MapQueue, access), |it| it.store(access, SeqCst));
        std::sync::atomic::fence(SeqCst);
    }

    /// The buffers that have needed a map since the last call: to be read, and to be written.
    pub fn take_wanted(&mut self, ram: &GuestRam) -> [u64; 2] {
        [0, 1].map(|index| {
            let place = offset_of!(wire::MapQueue, wanted) + index * size_of::<u32>();
            let now =
                self.with_word(ram, place, |it| it.load(Relaxed)).unwrap_or(self.wanted[index]);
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
            self.with_word(ram, offset, |it| it.store(value, Release));
        }
    }
}
