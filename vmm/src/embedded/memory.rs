//! Allocates the guest's RAM.

use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use ringfence_backend::ram::GuestRam;
use ringfence_policies::options::format_size;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::{Advice, madvise};
use vm_memory::{FileOffset, GuestAddress, GuestRegionMmap, MmapRegion};

use super::config::MemoryConfig;
use super::layout;

pub fn allocate(config: &MemoryConfig) -> anyhow::Result<GuestRam> {
    map_regions(config).map_err(|error| {
        let fix = match config.hugepages {
            true => "make it whole huge pages, and reserve them in /sys/kernel/mm/hugepages",
            false => "give the guest less",
        };
        anyhow!("--memory: cannot allocate {}: {error:#}; {fix}", format_size(config.size))
    })
}

fn map_regions(config: &MemoryConfig) -> anyhow::Result<GuestRam> {
    let file = (config.shared || config.hugepages).then(|| backing_file(config)).transpose()?;
    let flags = match (&file, config.hugepages) {
        // Reserved now, or the guest would die when it touches a page that is not there.
        (Some(_), true) => libc::MAP_SHARED,
        (Some(_), false) => libc::MAP_SHARED | libc::MAP_NORESERVE,
        (None, _) => libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
    };
    let (mut regions, mut offset) = (Vec::new(), 0);
    for range in layout::ram_ranges(config.size) {
        let (size, access) = (range.end - range.start, libc::PROT_READ | libc::PROT_WRITE);
        let place = file.clone().map(|file| FileOffset::from_arc(file, offset));
        let mapping = MmapRegion::build(place, size as usize, access, flags)?;
        advise(&mapping, config)?;
        let region = GuestRegionMmap::new(mapping, GuestAddress(range.start));
        regions.push(region.context("its addresses overflow")?);
        offset += size;
    }
    Ok(GuestRam::from_regions(regions)?)
}

fn backing_file(config: &MemoryConfig) -> io::Result<Arc<File>> {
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
fn advise(mapping: &MmapRegion, config: &MemoryConfig) -> io::Result<()> {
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
