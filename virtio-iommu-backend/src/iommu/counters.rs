//! The frontend's counters, which stay in guest RAM and are read for status.

use std::collections::BTreeMap;

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use zerocopy::IntoBytes;

use super::{Refusal, wire};
use crate::ram::GuestRam;

/// Linux's limit on x86.
const MAX_CPUS: u32 = 8192;
const FIELDS: usize = size_of::<wire::Counters>() / 8;

/// Where each CPU's are, and how many of their bytes this frontend has.
#[derive(Default)]
pub struct SharedCounters(BTreeMap<u32, (GuestAddress, usize)>);

impl SharedCounters {
    /// `size` is at most that of [`wire::Counters`].
    pub fn add(&mut self, cpu: u32, phys: u64, size: usize, ram: &GuestRam) -> Result<(), Refusal> {
        if cpu >= MAX_CPUS || !ram.check_range(GuestAddress(phys), size) {
            return Err(Refusal::Invalid("counters are of no CPU, or not in RAM"));
        }
        self.0.insert(cpu, (GuestAddress(phys), size));
        Ok(())
    }

    pub fn sum(&self, ram: &GuestRam) -> Option<wire::Counters> {
        let mut sum = [0u64; FIELDS];
        for &(address, size) in self.0.values() {
            let mut cpu = [0u64; FIELDS];
            ram.read_slice(&mut cpu.as_mut_bytes()[..size], address).ok()?;
            sum.iter_mut().zip(cpu).for_each(|(sum, count)| *sum = sum.wrapping_add(count));
        }
        (!self.0.is_empty()).then_some(zerocopy::transmute!(sum))
    }
}
