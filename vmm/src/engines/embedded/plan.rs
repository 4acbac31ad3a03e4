//! A machine that has passed every check which needs neither KVM nor a device.

use anyhow::Context;
use ringfence_backend::ram::GuestRam;
use ringfence_policies::Invalidation;
use vm_memory::GuestAddress;

use super::boot::{self, BootConfig};
use super::config::{Config, DiskSource};
use super::{Embedded, layout, stock_driver};
use crate::config::{Checked, SerialMode, TenantSpec, flag};
use crate::confine::sandbox::Files;
use crate::engines::helper::Helper;
use crate::engines::{Engine, EnginePlan, Site};
use crate::process::logging;
use crate::tenant::console::Outlet;

pub struct Plan {
    pub(super) checked: Checked,
    pub(super) config: Config,
    pub(super) serial: SerialMode,
    pub(super) images: boot::Images,
    /// When Linux's own driver will unmap, given the command line.
    pub(super) stock_driver: Invalidation,
}

impl Plan {
    pub fn new(spec: TenantSpec) -> anyhow::Result<Self> {
        let (config, serial) = (Config::of(&spec)?, spec.serial_mode().context(flag::SERIAL)?);
        let boot = BootConfig {
            kernel: spec
                .kernel
                .clone()
                .context("there is nothing to boot; give --kernel or --firmware")?,
            initramfs: spec.initramfs.clone(),
            cmdline: spec.cmdline.clone().unwrap_or_default(),
        };
        let checked = spec.check()?;
        let (mut images, mut stock_driver) = (boot::Images::open(&boot)?, Invalidation::Strict);
        if checked.spec.devices.iter().any(|device| device.iommu) && !images.is_multiboot() {
            let policy = &checked.terms.policy;
            let wanted = policy.settings.invalidation;
            images.start_cmdline_with(stock_driver::word_for(wanted)).context(flag::CMDLINE)?;
            if !policy.maps_all_ram() {
                images.change_cmdline(stock_driver::without_passthrough);
            }
            stock_driver = stock_driver::asked_for(&boot.cmdline).unwrap_or(wanted);
        }
        for file in checked.spec.disks.iter().filter_map(|disk| disk.file()) {
            file.check(&[]).context(flag::DISK)?;
        }
        Ok(Self { checked, config, serial, images, stock_driver })
    }

    /// Adds the files that a launch opens.
    fn add_files(&self, mut files: Files) -> Files {
        files.read_and_write("/dev/kvm");
        Outlet::add_files(&self.serial, &mut files);
        for (source, _) in &self.config.disks {
            match source {
                DiskSource::Image(image) if image.file.readonly => files.read(&image.file.path),
                DiskSource::Image(image) => files.read_and_write(&image.file.path),
                DiskSource::VhostUser(_) => {}
            }
        }
        files
    }
}

impl EnginePlan for Plan {
    fn checked(&self) -> &Checked {
        &self.checked
    }

    fn needs_folder(&self) -> bool {
        false
    }

    fn hears_serial(&self) -> bool {
        self.serial != SerialMode::Off
    }

    fn rehearse(&self) -> anyhow::Result<()> {
        rehearse_boot(&self.images, self.config.memory.size)
    }

    fn build<'a>(self: Box<Self>, site: Site<'a>) -> anyhow::Result<Box<dyn Engine + 'a>> {
        let helper = Helper::start(self.checked.spec.boot_files(), site.successor, None)?;
        if !self.checked.spec.no_sandbox {
            self.add_files(site.files).restrict()?;
        }
        logging::stop_waiting()?;
        // The sandbox cannot read the folder of `--own-user` to empty it. The next launch does that.
        std::mem::forget(site.folder);
        Ok(Box::new(Embedded::new(*self, helper, site.life, site.saved)?))
    }
}

/// Loads the kernel as a boot does, into memory that costs only what it touches.
pub(super) fn rehearse_boot(images: &boot::Images, memory_bytes: u64) -> anyhow::Result<()> {
    let ranges = layout::ram_ranges(memory_bytes).into_iter();
    let ranges =
        ranges.map(|range| (GuestAddress(range.start), (range.end - range.start) as usize));
    let ram = GuestRam::from_ranges(&Vec::from_iter(ranges)).context(flag::MEMORY)?;
    images.load(&ram).map(drop)
}
