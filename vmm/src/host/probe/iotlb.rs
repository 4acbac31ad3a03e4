//! The size of the IOTLB. A disk reads one block into each of more and more pages in turn. The
//! time for a read steps up where their translations no longer fit.

use std::time::Instant;

use ringfence_backend::host_iommu::{Access, HostIommu};
use serde::Serialize;

use super::nvme::Nvme;
use super::{FIRST_ADDRESS, Page, median};

/// The submission and the completion queue take an entry each.
const QUEUE_PAGES: u64 = 2;
/// The points take turns, so that a drift in the disk's speed bends none of them.
const PASSES: usize = 4;
/// A page walk that hits the CPU's cache takes longer than this.
const SMALLEST_STEP_NS: u64 = 20;

#[derive(Serialize)]
pub struct Point {
    /// The pages in use, including those of the queues.
    pub pages: u64,
    /// The median.
    pub read_ns: u64,
}

#[derive(Serialize)]
pub struct Curve {
    pub points: Vec<Point>,
    /// `None` if the curve has no step.
    pub entries: Option<u64>,
}

/// The pages before the largest step, if that stands clear of what the curve does before it.
fn entries(points: &[Point]) -> Option<u64> {
    let step = |at: usize| {
        let (before, after) = points.split_at(at);
        let times = || before.iter().map(|point| point.read_ns);
        let (low, high) = (times().min()?, times().max()?);
        let rise = after.iter().map(|point| point.read_ns).min()?.checked_sub(high)?;
        (rise >= SMALLEST_STEP_NS.max(2 * (high - low))).then_some((rise, points[at - 1].pages))
    };
    (3..points.len()).filter_map(step).max().map(|(_, pages)| pages)
}

/// One page stands at every address, so that only the translation differs. The curve ends at
/// `most` pages, or where the host maps no more.
pub fn measure(
    disk: &mut Nvme,
    iommu: &mut dyn HostIommu,
    page: &Page,
    most: u64,
    reads: usize,
) -> anyhow::Result<Curve> {
    let address = |index: u64| FIRST_ADDRESS + index * page.size();
    let mapped = (0..most - QUEUE_PAGES)
        .take_while(|index| iommu.map(address(*index), page.memory(), Access::READ_WRITE).is_ok())
        .count() as u64;
    let sizes = (2..=(mapped + QUEUE_PAGES).ilog2()).map(|order| 1 << order);
    let mut samples: Vec<(u64, Vec<u64>)> = sizes.map(|pages| (pages, Vec::new())).collect();
    for _ in 0..PASSES {
        for (pages, times) in &mut samples {
            let buffers = *pages - QUEUE_PAGES;
            // The first round only fills the IOTLB.
            for turn in 0..buffers + reads.div_ceil(PASSES) as u64 {
                let start = Instant::now();
                disk.read_block(0, address(turn % buffers))?;
                times.extend((turn >= buffers).then(|| start.elapsed().as_nanos() as u64));
            }
        }
    }
    if mapped > 0 {
        iommu.unmap(FIRST_ADDRESS, mapped * page.size())?;
    }
    let point = |(pages, times)| Point { pages, read_ns: median(times) };
    let points: Vec<_> = samples.into_iter().map(point).collect();
    Ok(Curve { entries: entries(&points), points })
}

#[test]
fn a_step_counts_only_if_it_stands_clear_of_the_noise() {
    let entries_of = |times: &[u64]| {
        let point = |(at, &read_ns): (usize, _)| Point { pages: 4 << at, read_ns };
        entries(&times.iter().enumerate().map(point).collect::<Vec<_>>())
    };
    assert_eq!(entries_of(&[9000, 9010, 8990, 9005, 9000, 9300, 9310, 9340]), Some(64));
    assert_eq!(entries_of(&[9000, 9010, 8990, 9005, 9000, 9300, 9000, 9010]), None);
    assert_eq!(entries_of(&[9000, 9400, 8800, 9100, 9500, 9600]), None);
    assert_eq!(entries_of(&[9000, 9000, 9000, 9001, 9002]), None);
    assert_eq!(entries_of(&[]), None);
}
