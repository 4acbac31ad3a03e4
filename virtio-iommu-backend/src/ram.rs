//! The guest's RAM.

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use vm_memory::{
    AtomicInteger, ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError,
    GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, VolatileMemory, VolatileSlice,
};

use crate::written;

pub type GuestRam = GuestMemoryMmap<()>;

/// The guest-physical ranges, in order.
pub fn regions(ram: &GuestRam) -> impl Iterator<Item = Range<u64>> + '_ {
    ram.iter().map(|region| region.start_addr().0..region.start_addr().0 + region.len())
}

/// What is RAM of this range.
pub fn parts(ram: &GuestRam, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
    regions(ram)
        .map(move |region| region.start.max(range.start)..region.end.min(range.end))
        .filter(|part| !part.is_empty())
}

pub fn size(ram: &GuestRam) -> u64 {
    ram.iter().map(|region| region.len()).sum()
}

/// The address past the last byte.
pub fn end(ram: &GuestRam) -> u64 {
    regions(ram).last().map_or(0, |region| region.end)
}

/// `None` unless one region has it all. A guest has few regions, so this beats vm-memory's search.
#[inline(always)]
pub(crate) fn slice(ram: &GuestRam, phys: u64, length: usize) -> Option<VolatileSlice<'_>> {
    let offset_in = |region: &GuestRegionMmap| phys.wrapping_sub(region.start_addr().0);
    let region = ram.iter().find(|region| offset_in(region) < region.len())?;
    VolatileMemory::get_slice(&**region, offset_in(region) as usize, length).ok()
}

/// Reads a word that the guest may change at the same time. `None` if it is not in RAM.
#[inline(always)]
pub(crate) fn read_atomic<A: AtomicInteger, T>(
    ram: &GuestRam,
    phys: u64,
    read: impl FnOnce(&A) -> T,
) -> Option<T> {
    slice(ram, phys, size_of::<A>())?.get_atomic_ref(0).ok().map(read)
}

/// The same for work that may change the word.
#[inline(always)]
pub(crate) fn with_atomic<A: AtomicInteger, T>(
    ram: &GuestRam,
    phys: u64,
    work: impl FnOnce(&A) -> T,
) -> Option<T> {
    read_atomic(ram, phys, work).inspect(|_| written::note(phys, size_of::<A>() as u64))
}

/// Reads a value once, which the guest may change at the same time. `None` if it is not in RAM.
#[inline(always)]
pub(crate) fn load<T: ByteValued>(ram: &GuestRam, phys: u64) -> Option<T> {
    Some(slice(ram, phys, size_of::<T>())?.get_ref(0).ok()?.load())
}

/// As vm-memory's `read_slice`, and quicker within one region.
#[inline(always)]
pub(crate) fn read(ram: &GuestRam, phys: u64, bytes: &mut [u8]) -> Result<(), GuestMemoryError> {
    let Some(slice) = slice(ram, phys, bytes.len()) else {
        return ram.read_slice(bytes, GuestAddress(phys));
    };
    slice.copy_to(bytes);
    Ok(())
}

/// As vm-memory's `write_slice`, and quicker within one region.
#[inline(always)]
pub(crate) fn write(ram: &GuestRam, phys: u64, bytes: &[u8]) -> Result<(), GuestMemoryError> {
    let in_one_region = slice(ram, phys, bytes.len()).map(|slice| slice.copy_from(bytes));
    let result = in_one_region.map_or_else(|| ram.write_slice(bytes, GuestAddress(phys)), Ok);
    written::note(phys, bytes.len() as u64);
    result
}

#[inline]
pub(crate) fn contains(ram: &GuestRam, phys: u64, length: usize) -> bool {
    slice(ram, phys, length).is_some() || ram.check_range(GuestAddress(phys), length)
}

/// Has the process own each page, as a write would, without changing it. Before Linux 6.2, a
/// read-only pin can get the shared page of zeros, which the guest's next write replaces.
#[inline]
pub(crate) fn make_own(memory: &VolatileSlice) {
    for offset in (0..memory.len()).step_by(ringfence_policies::PAGE_SIZE as usize) {
        if let Ok(byte) = memory.get_atomic_ref::<AtomicU8>(offset) {
            // It needs the right to write even where it finds another value.
            let _ = byte.compare_exchange(0, 0, Relaxed, Relaxed);
        }
    }
}
