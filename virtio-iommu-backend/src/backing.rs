//! The host's pages behind the guest's RAM: which are there, and giving them up.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use ringfence_policies::PAGE_SIZE;
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

use crate::ram::GuestRam;

/// Pages that one call asks about. The call holds up changes to the process's address space.
const PAGES_AT_ONCE: u64 = 4096;

/// Each region with the offsets that this guest-physical range has in it.
fn offsets_in(
    ram: &GuestRam,
    range: Range<u64>,
) -> impl Iterator<Item = (&GuestRegionMmap, Range<u64>)> {
    let within = move |region: &GuestRegionMmap| {
        let offset = |phys: u64| phys.saturating_sub(region.start_addr().0).min(region.len());
        offset(range.start)..offset(range.end)
    };
    ram.iter().map(move |region| (region, within(region))).filter(|(_, part)| !part.is_empty())
}

/// Their size, if the region has reserved huge pages.
fn huge_pages_of(region: &GuestRegionMmap) -> io::Result<Option<u64>> {
    let Some(place) = region.file_offset() else { return Ok(None) };
    let system = rustix::fs::fstatfs(place.file())?;
    Ok((system.f_type == libc::HUGETLBFS_MAGIC).then_some(system.f_bsize as u64))
}

/// Frees the host's whole pages in the range, which then read as zeros. A device that has one of
/// them pinned would go on using the old page.
pub(crate) fn discard(ram: &GuestRam, range: Range<u64>) -> io::Result<()> {
    for (region, part) in offsets_in(ram, range) {
        let page = huge_pages_of(region)?.unwrap_or(PAGE_SIZE);
        let (start, end) = (part.start.next_multiple_of(page), part.end / page * page);
        let advice = region.file_offset().map_or(Advice::LinuxDontNeed, |_| Advice::LinuxRemove);
        if start < end {
            let memory = region.as_ptr().wrapping_add(start as usize).cast();
            // SAFETY: the range is within a mapping of guest RAM, which is only ever accessed as volatile.
            unsafe { madvise(memory, (end - start) as usize, advice) }?;
        }
    }
    Ok(())
}

fn resident_in(region: &GuestRegionMmap, part: Range<u64>) -> io::Result<u64> {
    let (mut flags, mut pages) = ([0u8; PAGES_AT_ONCE as usize], 0);
    for start in part.clone().step_by((PAGES_AT_ONCE * PAGE_SIZE) as usize) {
        let count = (part.end - start).div_ceil(PAGE_SIZE).min(PAGES_AT_ONCE) as usize;
        let memory = region.as_ptr().wrapping_add(start as usize).cast();
        // SAFETY: the call reads no memory, and `flags` has a byte for each page.
        if unsafe { libc::mincore(memory, count * PAGE_SIZE as usize, flags.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        pages += flags[..count].iter().map(|flag| u64::from(flag & 1)).sum::<u64>();
    }
    Ok(pages * PAGE_SIZE)
}

/// The bytes of ordinary memory that the host would have to find, to pin this range.
pub(crate) fn absent_bytes(ram: &GuestRam, range: Range<u64>) -> io::Result<u64> {
    let absent = |(region, part): (_, Range<u64>)| match huge_pages_of(region)? {
        Some(_) => Ok(0),
        None => Ok((part.end - part.start).saturating_sub(resident_in(region, part)?)),
    };
    offsets_in(ram, range).map(absent).sum()
}

/// Of all RAM, in bytes.
#[derive(Default)]
pub struct Backing {
    pub resident: u64,
    /// What the RAM's files hold outside the host's memory.
    pub paged_out: u64,
    /// Whether some RAM has no file, so that only the process's own account shows its swap.
    pub is_anonymous: bool,
}

/// It takes time in proportion to the RAM.
pub fn measure(ram: &GuestRam) -> io::Result<Backing> {
    let (mut backing, mut files, mut stored) = (Backing::default(), Vec::new(), 0);
    let mut resident_in_files = 0;
    for region in ram.iter() {
        let is_huge = huge_pages_of(region)?.is_some();
        let resident = if is_huge { 0 } else { resident_in(region, 0..region.len())? };
        backing.resident += resident;
        let Some(place) = region.file_offset() else {
            backing.is_anonymous = true;
            continue;
        };
        resident_in_files += resident;
        let file = rustix::fs::fstat(place.file())?;
        if !files.contains(&(file.st_dev, file.st_ino)) {
            files.push((file.st_dev, file.st_ino));
            // Huge pages are never swapped, and our own mapping shows only those that we have touched.
            *if is_huge { &mut backing.resident } else { &mut stored } +=
                file.st_blocks as u64 * 512;
        }
    }
    Ok(Backing { paged_out: stored.saturating_sub(resident_in_files), ..backing })
}
