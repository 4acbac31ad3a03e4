//! Assigned devices and the host IOMMU, through VFIO.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};

mod assigned;
mod regions;
mod sysfs;
mod type1;

pub use assigned::AssignedDevice;
pub use sysfs::{HostDevice, interrupts_are_remapped};
pub use type1::Type1;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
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
    #[error("{0} is in use by another process; stop that tenant or choose another device")]
    InUse(String),
    #[error("cannot open {path}: {error}; load vfio-pci, and give this user access to that file")]
    Access { path: String, error: io::Error },
    #[error("VFIO refused {0}: {1}; the host's kernel log may say why")]
    Vfio(String, String),
}

/// A host IOMMU group, opened: one address space and the devices in it.
pub struct Group {
    pub iommu: Type1,
    pub devices: Vec<Arc<AssignedDevice>>,
}

/// Opens the devices at these sysfs paths, once it is certain that the host can isolate them.
pub fn open(paths: &[&Path]) -> Result<Vec<Group>, AssignError> {
    let groups = sysfs::whole_groups(paths)?;
    if !groups.is_empty() && sysfs::interrupts_are_unsafe() {
        return Err(AssignError::NoInterruptRemapping);
    }
    groups.into_iter().map(open_group).collect()
}

fn open_group(members: Vec<HostDevice>) -> Result<Group, AssignError> {
    let address = members[0].address.clone();
    let container = Arc::new(VfioContainer::new(None).map_err(|error| explain(&address, error))?);
    let mut devices = Vec::new();
    for member in members {
        let address = member.address.clone();
        let device = VfioDevice::new(&member.path, container.clone(), true);
        let assigned =
            AssignedDevice::new(member, device.map_err(|error| explain(&address, error))?);
        devices.push(Arc::new(assigned.map_err(|error| refused(&address, error))?));
    }
    let iommu = Type1::new(container).map_err(|error| refused(&address, error))?;
    Ok(Group { iommu, devices })
}

fn refused(address: &str, error: impl ToString) -> AssignError {
    AssignError::Vfio(address.into(), error.to_string())
}

fn explain(address: &str, error: VfioError) -> AssignError {
    match error {
        VfioError::OpenContainer(error) => {
            AssignError::Access { path: "/dev/vfio/vfio".into(), error }
        }
        VfioError::OpenGroup(error, _) if error.kind() == io::ErrorKind::ResourceBusy => {
            AssignError::InUse(address.into())
        }
        VfioError::OpenGroup(error, group) => {
            AssignError::Access { path: format!("/dev/vfio/{group}"), error }
        }
        VfioError::ContainerSetIOMMU(error) if error.errno() == libc::EPERM => {
            AssignError::NoInterruptRemapping
        }
        other => refused(address, other),
    }
}
