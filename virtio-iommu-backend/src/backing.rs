//! The host's pages behind the guest's RAM: which are there, and giving them up.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use ringfence_policies::PAGE_SIZE;
use rustix::fs::SeekFrom;
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};
use zerocopy::IntoBytes;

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

/// Whether the region is from the host's pool of huge pages.
fn is_reserved(region: &GuestRegionMmap) -> io::Result<bool> {
    let Some(place) = region.file_offset() else { return Ok(false) };
    Ok(rustix::fs::fstatfs(place.file())?.f_type == libc::HUGETLBFS_MAGIC)
}

/// True also if the host cannot say.
pub(crate) fn has_reserved_pages(ram: &GuestRam) -> bool {
    ram.iter().any(|region| is_reserved(region).unwrap_or(true))
}

/// Frees the host's whole pages in the range, which then read as zeros. A device that has one of
/// them pinned would go on using the old page.
pub(crate) fn discard(ram: &GuestRam, range: Range<u64>) -> io::Result<()> {
    for (region, part) in offsets_in(ram, range) {
        let (start, end) = (part.start.next_multiple_of(PAGE_SIZE), part.end & !(PAGE_SIZE - 1));
        let advice = region.file_offset().map_or(Advice::LinuxDontNeed, |_| Advice::LinuxRemove);
        if start < end {
            let memory = region.as_ptr().wrapping_add(start as usize).cast();
            // SAFETY: the range is within a mapping of guest RAM, which is only ever accessed as volatile.
            unsafe { madvise(memory, (end - start) as usize, advice) }?;
        }
    }
    Ok(())
}

/// Call it before a sandbox closes, if some RAM will have no file.
pub fn open_page_map() -> io::Result<&'static File> {
    static PAGE_MAP: OnceLock<File> = OnceLock::new();
    if let Some(file) = PAGE_MAP.get() {
        return Ok(file);
    }
    File::open("/proc/self/pagemap").map(|file| PAGE_MAP.get_or_init(|| file))
}

/// Of anonymous memory. A page that was only read is the kernel's one page of zeros, and a merged
/// page is shared too. A pin has to replace both, so neither counts.
fn own_pages(memory: *mut u8, count: usize) -> io::Result<usize> {
    const PRESENT_AND_EXCLUSIVE: u64 = 1 << 63 | 1 << 56;
    let entries = &mut [0u64; PAGES_AT_ONCE as usize][..count];
    let offset = memory.addr() as u64 / PAGE_SIZE * size_of::<u64>() as u64;
    open_page_map()?.read_exact_at(entries.as_mut_bytes(), offset)?;
    Ok(entries.iter().filter(|it| *it & PRESENT_AND_EXCLUSIVE == PRESENT_AND_EXCLUSIVE).count())
}

/// Of a file, whichever process has touched them.
fn cached_pages(memory: *mut u8, count: usize) -> io::Result<usize> {
    let flags = &mut [0u8; PAGES_AT_ONCE as usize][..count];
    // SAFETY: the call reads no memory, and `flags` has a byte for each page.
    if unsafe { libc::mincore(memory.cast(), count * PAGE_SIZE as usize, flags.as_mut_ptr()) } != 0
    {
        return Err(io::Error::last_os_error());
    }
    Ok(flags.iter().filter(|flag| *flag & 1 != 0).count())
}

fn resident_in(region: &GuestRegionMmap, part: Range<u64>) -> io::Result<u64> {
    let resident_pages = if region.file_offset().is_some() { cached_pages } else { own_pages };
    let of_piece = |start: u64| {
        let count = (part.end - start).div_ceil(PAGE_SIZE).min(PAGES_AT_ONCE) as usize;
        Ok(resident_pages(region.as_ptr().wrapping_add(start as usize), count)? as u64 * PAGE_SIZE)
    };
    part.clone().step_by((PAGES_AT_ONCE * PAGE_SIZE) as usize).map(of_piece).sum()
}

/// The bytes of ordinary memory that the host would have to find, to pin this range.
pub fn absent_bytes(ram: &GuestRam, range: Range<u64>) -> io::Result<u64> {
    let absent = |(region, part): (_, Range<u64>)| match is_reserved(region)? {
        true => Ok(0),
        false => Ok((part.end - part.start).saturating_sub(resident_in(region, part)?)),
    };
    offsets_in(ram, range).map(absent).sum()
}

/// The guest-physical ranges that may hold anything but zeros. Reading a hole of a file would fill it.
pub fn written_ranges(ram: &GuestRam) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    for region in ram.iter() {
        let (start, size) = (region.start_addr().0, region.len());
        let Some(place) = region.file_offset() else {
            ranges.push(start..start + size);
            continue;
        };
        let find = |what| match rustix::fs::seek(place.file(), what) {
            Err(rustix::io::Errno::NXIO) => Ok(size),
            found => found.map(|offset| (offset - place.start()).min(size)),
        };
        let mut data = find(SeekFrom::Data(place.start()))?;
        while data < size {
            let hole = find(SeekFrom::Hole(place.start() + data))?;
            ranges.push(start + data..start + hole);
            data = find(SeekFrom::Data(place.start() + hole))?;
        }
    }
    Ok(ranges)
}

/// The NUMA node that has the page at this address of our own.
fn node_of(memory: *mut u8) -> io::Result<u32> {
    /// `MPOL_F_NODE` and `MPOL_F_ADDR`.
    const NODE_OF_ADDRESS: libc::c_ulong = 3;
    let (mut node, no_mask) = (0u32, std::ptr::null_mut::<libc::c_ulong>());
    // SAFETY: the call writes one int to `node`, and only looks the address up.
    match unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            no_mask,
            0usize,
            memory,
            NODE_OF_ADDRESS,
        )
    } {
        0 => Ok(node),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Looks at about this many pages, spread over all RAM. Returns the NUMA node of each that is resident.
pub fn sample_nodes(ram: &GuestRam, pages: u64) -> io::Result<Vec<u32>> {
    let step = (crate::ram::size(ram) / pages).max(1).next_multiple_of(PAGE_SIZE) as usize;
    let mut nodes = Vec::new();
    for region in ram.iter() {
        for offset in (0..region.len()).step_by(step) {
            // Asking about an absent page would bring it in.
            if resident_in(region, offset..offset + PAGE_SIZE)? > 0 {
                nodes.push(node_of(region.as_ptr().wrapping_add(offset as usize))?);
            }
        }
    }
    Ok(nodes)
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
        let is_huge = is_reserved(region)?;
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

#[test]
fn a_page_that_was_only_read_is_not_resident() {
    use vm_memory::{Bytes, GuestAddress};

    let ram = GuestRam::from_ranges(&[(GuestAddress(0), 16 * PAGE_SIZE as usize)]).unwrap();
    ram.read_slice(&mut [0; 16 * PAGE_SIZE as usize], GuestAddress(0)).unwrap();
    ram.write_obj(1u8, GuestAddress(PAGE_SIZE)).unwrap();
    assert_eq!(absent_bytes(&ram, 0..u64::MAX).unwrap(), 15 * PAGE_SIZE);
    assert_eq!(measure(&ram).unwrap().resident, PAGE_SIZE);
}
