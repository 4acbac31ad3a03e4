//! The time that the host takes to map a page, and to unmap it.

use std::io;
use std::time::{Duration, Instant};

use ringfence_backend::host_iommu::{Access, HostIommu};
use serde::Serialize;

use super::{FIRST_ADDRESS, Page, median};

const ROUNDS: std::ops::RangeInclusive<usize> = 5..=2000;
const PATIENCE: Duration = Duration::from_secs(1);

/// Medians.
#[derive(Serialize)]
pub struct Costs {
    pub map_ns: u64,
    pub unmap_ns: u64,
}

pub fn measure(iommu: &mut dyn HostIommu, page: &Page) -> io::Result<Costs> {
    // A neighbour keeps the page tables in place, as other mappings do for a tenant.
    let neighbour = Page::new(4096).map_err(io::Error::other)?;
    let (address, size) = (FIRST_ADDRESS, page.size());
    iommu.map(address + size, neighbour.memory(), Access::READ_WRITE)?;
    let (mut maps, mut unmaps, start) = (Vec::new(), Vec::new(), Instant::now());
    let mut rounds = || {
        while maps.len() < *ROUNDS.start()
            || maps.len() < *ROUNDS.end() && start.elapsed() < PATIENCE
        {
            let before = Instant::now();
            iommu.map(address, page.memory(), Access::READ_WRITE)?;
            let between = Instant::now();
            iommu.unmap(address, size)?;
            unmaps.push(between.elapsed().as_nanos() as u64);
            maps.push((between - before).as_nanos() as u64);
        }
        io::Result::Ok(())
    };
    let result = rounds();
    iommu.unmap(address + size, neighbour.size())?;
    result.map(|()| Costs { map_ns: median(maps), unmap_ns: median(unmaps) })
}
