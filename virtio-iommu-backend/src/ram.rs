//! The guest's RAM.

use std::ops::Range;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

pub type GuestRam = GuestMemoryMmap<()>;

/// The guest-physical ranges, in order.
pub fn regions(ram: &GuestRam) -> impl Iterator<Item = Range<u64>> + '_ {
    ram.iter().map(|region| region.start_addr().0..region.start_addr().0 + region.len())
}

/// The address past the last byte.
pub fn end(ram: &GuestRam) -> u64 {
    regions(ram).last().map_or(0, |region| region.end)
}
