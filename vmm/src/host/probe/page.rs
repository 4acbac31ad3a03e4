//! One page of a chosen size, for a device to reach.

use std::io;

use anyhow::anyhow;
use ringfence_policies::options::format_size;
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

const TRANSPARENT_SIZE: usize = 2 << 20;
const MADV_COLLAPSE: i32 = 25;

pub struct Page {
    region: MmapRegion,
    offset: usize,
    size: usize,
}

fn anonymous(size: usize, flags: i32) -> anyhow::Result<MmapRegion> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags;
    Ok(MmapRegion::build(None, size, libc::PROT_READ | libc::PROT_WRITE, flags)?)
}

impl Page {
    pub fn new(size: u64) -> anyhow::Result<Self> {
        let flags = match size {
            4096 => 0,
            _ => libc::MAP_HUGETLB | (size.ilog2() << libc::MAP_HUGE_SHIFT) as i32,
        };
        let page = anonymous(size as usize, flags | libc::MAP_POPULATE);
        let page = page.map(|region| Self { region, offset: 0, size: size as usize });
        let is_transparent = size as usize == TRANSPARENT_SIZE;
        page.or_else(|error| if is_transparent { Self::transparent() } else { Err(error) }).map_err(|_| {
            anyhow!(
                "no {} page is free; reserve one in /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages",
                format_size(size),
                size >> 10
            )
        })
    }

    /// The kernel collapses a range only if it comes out as one huge page.
    #[allow(unsafe_code)]
    fn transparent() -> anyhow::Result<Self> {
        let region = anonymous(2 * TRANSPARENT_SIZE, 0)?;
        let offset = region.as_ptr().align_offset(TRANSPARENT_SIZE);
        let page = Self { region, offset, size: TRANSPARENT_SIZE };
        page.memory().copy_from(&[0u8]);
        let start = page.memory().ptr_guard_mut().as_ptr().cast();
        // SAFETY: the range lies in a mapping of ours, and this advice keeps its contents.
        match unsafe { libc::madvise(start, page.size, MADV_COLLAPSE) } {
            0 => Ok(page),
            _ => Err(io::Error::last_os_error().into()),
        }
    }

    pub fn memory(&self) -> VolatileSlice<'_> {
        self.region.get_slice(self.offset, self.size).expect("the page lies in its region")
    }

    pub fn size(&self) -> u64 {
        self.size as u64
    }
}
