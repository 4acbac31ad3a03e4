//! A machine that has passed every check which needs neither KVM nor a device.

use anyhow::Context;
use ringfence_backend::ram::GuestRam;
use ringfence_policies::{Invalidation, Policy};
use vm_memory::GuestAddress;

use super::config::DiskSource;
use super::{Config, boot, layout, stock_driver};
use crate::flags::DeviceFlag;

pub struct Plan {
    pub config: Config,
    pub(super) images: boot::Images,
    /// When Linux's own driver will unmap, given the command line.
    pub(super) stock_driver: Invalidation,
}

impl Plan {
    pub fn new(config: Config, devices: &[DeviceFlag], policy: &Policy) -> anyhow::Result<Self> {
        let (mut images, mut stock_driver) =
            (boot::Images::open(&config.boot)?, Invalidation::Strict);
        if devices.iter().any(|device| device.iommu) && !images.is_multiboot() {
            let wanted = policy.settings.invalidation;
            images.start_cmdline_with(stock_driver::word_for(wanted))?;
            if !policy.maps_all_ram() {
                images.change_cmdline(stock_driver::without_passthrough);
            }
            stock_driver = stock_driver::asked_for(&config.boot.cmdline).unwrap_or(wanted);
        }
        for disk in &config.disks {
            if let DiskSource::Image(image) = &disk.source {
                image.file.check(&[]).context("--disk")?;
            }
        }
        Ok(Self { config, images, stock_driver })
    }

    pub fn rehearse_boot(&self) -> anyhow::Result<()> {
        rehearse_boot(&self.images, self.config.memory.size)
    }
}

/// Loads the kernel as a boot does, into memory that costs only what it touches.
pub(super) fn rehearse_boot(images: &boot::Images, memory_bytes: u64) -> anyhow::Result<()> {
    let ranges = layout::ram_ranges(memory_bytes).into_iter();
    let ranges =
        ranges.map(|range| (GuestAddress(range.start), (range.end - range.start) as usize));
    let ram = GuestRam::from_ranges(&Vec::from_iter(ranges)).context("--memory")?;
    images.load(&ram).map(drop)
}
