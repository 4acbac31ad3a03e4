//! Allocates the guest's RAM.

use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use ringfence_backend::backing;
use ringfence_backend::ram::GuestRam;
use ringfence_policies::options::format_size;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::process::{DumpableBehavior, dumpable_behavior, set_dumpable_behavior};
use vm_memory::{FileOffset, GuestAddress, GuestRegionMmap, MmapRegion};

use super::layout;
use crate::config::{MemorySpec, flag};
use crate::host::huge_pages;

const HUGE_PAGE: usize = 2 << 20;

/// A process that has changed its user is not dumpable, and such a one may not open its own page map.
fn open_page_map() -> io::Result<()> {
    let before = dumpable_behavior()?;
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    let opened = backing::open_page_map().map(drop);
    if before != DumpableBehavior::Dumpable {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    opened
}

/// The host backs it with huge pages only if it is aligned to them, which not every kernel sees to.
/// It stays mapped until the process ends.
#[allow(unsafe_code)]
fn map_anonymous(size: usize) -> anyhow::Result<MmapRegion> {
    let (access, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel picks the place, so the mapping replaces nothing.
    let start = unsafe { mmap_anonymous(std::ptr::null_mut(), size + HUGE_PAGE, access, flags) }?;
    let start = start.cast::<u8>().map_addr(|address| address.next_multiple_of(HUGE_PAGE));
    let flags = flags.bits() as i32 | libc::MAP_ANONYMOUS;
    // SAFETY: the range is within that mapping, which nothing unmaps.
    Ok(unsafe { MmapRegion::build_raw(start, size, access.bits() as i32, flags) }?)
}

/// Only RAM that has a file can pass to a successor without a copy. So it gets one wherever that costs nothing.
fn wants_file(config: &MemorySpec) -> bool {
    let is_free = !config.mergeable && (!config.thp || huge_pages::shared_memory_is_as_fast());
    config.shared || config.hugepages || is_free && !config.written.has("shared")
}

/// `inherited` is a predecessor's file, which has the guest's RAM already.
pub fn allocate(config: &MemorySpec, inherited: Option<File>) -> anyhow::Result<GuestRam> {
    open_page_map().context("cannot open /proc/self/pagemap, which tells what RAM is resident")?;
    map_regions(config, inherited).map_err(|error| {
        let fix = match config.hugepages {
            true => "make it whole huge pages, and reserve them in /sys/kernel/mm/hugepages",
            false => "give the guest less",
        };
        anyhow!("cannot allocate {}: {error:#}; {fix}", format_size(config.size))
            .context(flag::MEMORY)
    })
}

fn map_regions(config: &MemorySpec, inherited: Option<File>) -> anyhow::Result<GuestRam> {
    let new_file = || wants_file(config).then(|| backing_file(config));
    let file = inherited.map(|file| Ok(file.into())).or_else(new_file).transpose()?;
    // Huge pages are reserved now, or the guest would die when it touches one that is not there.
    let flags = libc::MAP_SHARED | if config.hugepages { 0 } else { libc::MAP_NORESERVE };
    let (mut regions, mut offset) = (Vec::new(), 0);
    for range in layout::ram_ranges(config.size) {
        let (size, access) = (range.end - range.start, libc::PROT_READ | libc::PROT_WRITE);
        let place = file.clone().map(|file| FileOffset::from_arc(file, offset));
        let mapping = match place {
            Some(_) => MmapRegion::build(place, size as usize, access, flags)?,
            None => map_anonymous(size as usize)?,
        };
        advise(&mapping, config)?;
        let region = GuestRegionMmap::new(mapping, GuestAddress(range.start));
        regions.push(region.context("its addresses overflow")?);
        offset += size;
    }
    Ok(GuestRam::from_regions(regions)?)
}

fn backing_file(config: &MemorySpec) -> io::Result<Arc<File>> {
    let pages = match (config.hugepages, config.hugepage_size) {
        (false, _) => MemfdFlags::empty(),
        (true, None) => MemfdFlags::HUGETLB,
        (true, Some(0x20_0000)) => MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB,
        (true, Some(_)) => MemfdFlags::HUGETLB | MemfdFlags::HUGE_1GB,
    };
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | pages;
    let file = File::from(memfd_create("guest-ram", flags)?);
    file.set_len(config.size)?;
    // A vhost-user server gets this file, and must not cut RAM from under us.
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(Arc::new(file))
}

#[allow(unsafe_code)]
fn advise(mapping: &MmapRegion, config: &MemorySpec) -> io::Result<()> {
    // SAFETY: the range is one mapping of ours, and none of this advice changes its contents.
    let give = |advice| unsafe { madvise(mapping.as_ptr().cast(), mapping.size(), advice) };
    // These are hints, which a kernel without the feature refuses.
    let _ = give(Advice::LinuxDontDump);
    let _ = give(if config.thp { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage });
    if config.mergeable {
        give(Advice::LinuxMergeable)?;
    }
    if config.prefault {
        give(Advice::LinuxPopulateWrite)?;
    }
    Ok(())
}

#[test]
fn ram_of_any_size_starts_at_a_huge_page() {
    use vm_memory::GuestMemoryBackend;

    let private = crate::config::KeyValues::parse("size=3077M,shared=off").unwrap();
    let ram = allocate(&private.try_into().unwrap(), None).unwrap();
    assert_eq!(Vec::from_iter(ram.iter().map(|it| it.as_ptr().addr() % HUGE_PAGE)), [0, 0]);
}
