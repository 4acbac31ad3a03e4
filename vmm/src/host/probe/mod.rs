//! What page size costs on this host's IOMMU. The method is Würth's (2024).

pub mod costs;
pub mod iotlb;
pub mod nvme;
mod page;

pub use page::Page;

pub const PAGE_SIZES: [u64; 3] = [4 << 10, 2 << 20, 1 << 30];
/// Pages are mapped from here on: above the hole for interrupts, and the driver's own.
pub const FIRST_ADDRESS: u64 = 8 << 30;

fn median(mut samples: Vec<u64>) -> u64 {
    samples.sort_unstable();
    samples.get(samples.len() / 2).copied().unwrap_or(0)
}
