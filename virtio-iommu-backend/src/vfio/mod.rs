//! Assigned devices and the host IOMMU, through VFIO.

use std::io;
use std::path::{Path, PathBuf};

mod assigned;
mod deed;
mod device_file;
mod errors;
mod group;
mod interrupts;
mod ioctl;
mod iommufd;
mod leftovers;
mod obstacle;
mod regions;
mod reset;
mod sysfs;
mod type1;

pub use assigned::AssignedDevice;
pub use deed::{Conveyed, Deed, adopt};
pub use group::{Backend, IOMMUFD_FILE, OpenGroup};
pub use obstacle::Obstacle;
pub use reset::Resets;
pub use sysfs::{
    HostDevice, device_file, interrupts_are_remapped, is_bridge, is_vfio_driver, link_name,
    whole_groups,
};

#[derive(Debug, thiserror::Error)]
pub enum AssignError {
    #[error("{0} is not a PCI device; give one that `ringfence device list` shows")]
    NotPci(PathBuf),
    #[error("{0} is given twice; keep one")]
    Repeated(String),
    #[error(
        "{0} is behind no IOMMU; enable VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on"
    )]
    NoIommu(String),
    #[error(
        "{address} is bound to {driver}, not to vfio-pci; run `ringfence device bind {address}`"
    )]
    NotOnVfio { address: String, driver: String },
    #[error(
        "{address} shares IOMMU group {group} with {missing}, so the host cannot isolate them; assign the whole group, with a --device for each"
    )]
    PartialGroup { address: String, group: u32, missing: String },
    #[error(
        "this host has no interrupt remapping, so a device could attack it with forged interrupts; enable it in the firmware, and boot without intremap=off"
    )]
    NoInterruptRemapping,
    #[error(
        "this host's kernel has no iommufd for devices (CONFIG_IOMMUFD and CONFIG_VFIO_DEVICE_CDEV); use --host-iommu type1"
    )]
    NoIommufd,
    #[error(
        "{address} has no reset that is sure to clear it, so it could show this tenant what its last one left in it; {}set allow_unresettable = true in host.toml if its tenants trust each other",
        others.iter().map(|other| format!("assign {other} too, ")).chain((!others.is_empty()).then(|| "so that their bus can be reset, or ".into())).collect::<String>()
    )]
    NoReset { address: String, others: Vec<String> },
    #[error(
        "{0} has ATS enabled, so it could mark any address as translated and pass the IOMMU; boot the host with pci=noats, or set allow_ats = true in host.toml if you trust the device"
    )]
    Ats(String),
    #[error("{0} is in use by another process; stop that tenant or choose another device")]
    InUse(String),
    #[error("cannot open {path}: {error}; load vfio-pci, and give this user access to that file")]
    Access { path: String, error: io::Error },
    #[error("{0} cannot be assigned: {1}; {fix}", fix = .1.fix())]
    Obstacle(String, Obstacle),
    #[error("VFIO refused {0}: {1}; the host's kernel log may say why")]
    Vfio(String, String),
}

/// The risks that `host.toml` accepts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowed {
    pub unresettable: bool,
    pub ats: bool,
    pub mmio_stale_data: bool,
}

/// Opens and resets the devices at these sysfs paths, once it is certain that the host can
/// isolate them.
pub fn open(
    paths: &[&Path],
    backend: Backend,
    allowed: Allowed,
) -> Result<Vec<OpenGroup>, AssignError> {
    let groups = sysfs::whole_groups(paths)?;
    if !groups.is_empty() && sysfs::interrupts_are_unsafe() {
        return Err(AssignError::NoInterruptRemapping);
    }
    let groups = OpenGroup::open_all(groups, backend)?;
    let devices: Vec<_> = groups.iter().flat_map(|group| &group.devices).map(|it| &**it).collect();
    // Only now, because the kernel turns ATS on when it attaches a device.
    if let Some(device) = devices.iter().find(|it| !allowed.ats && it.has_ats_enabled()) {
        return Err(AssignError::Ats(device.host().address.clone()));
    }
    reset::reset_all(&devices, allowed.unresettable)?;
    Ok(groups)
}

/// Opens devices for a driver of our own, which unlike a guest will not have a device forge interrupts.
pub fn open_for_polling(paths: &[&Path], backend: Backend) -> Result<Vec<OpenGroup>, AssignError> {
    OpenGroup::open_all(sysfs::whole_groups(paths)?, backend)
}
