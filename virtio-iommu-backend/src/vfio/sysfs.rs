//! What sysfs says about devices and their isolation.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::AssignError;

/// A PCI device of the host that is ready to be assigned.
#[derive(Clone, Debug)]
pub struct HostDevice {
    pub path: PathBuf,
    /// Such as `0000:03:00.0`.
    pub address: String,
    pub group: u32,
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The last part of where a link leads.
pub fn link_name(link: impl AsRef<Path>) -> Option<String> {
    fs::read_link(link).ok().map(|target| file_name(&target))
}

/// Vendors' variants are named like mlx5_vfio_pci.
pub fn is_vfio_driver(name: &str) -> bool {
    name.replace('_', "-").ends_with("vfio-pci")
}

/// One of PCI, or a host bridge without a driver, such as those that fill AMD's groups.
pub fn is_bridge(device: &Path) -> bool {
    let class = fs::read_to_string(device.join("class")).unwrap_or_default();
    let is_unused = link_name(device.join("driver")).is_none_or(|driver| driver == "pci-stub");
    class.starts_with("0x0604") || class.starts_with("0x0600") && is_unused
}

impl HostDevice {
    pub fn find(given: &Path) -> Result<Self, AssignError> {
        let path = match given.canonicalize() {
            Err(error)
                if ![ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                return Err(AssignError::Access { path: given.display().to_string(), error });
            }
            path => path.ok(),
        };
        let path = path.filter(|path| link_name(path.join("subsystem")).as_deref() == Some("pci"));
        let path = path.ok_or_else(|| AssignError::NotPci(given.into()))?;
        let address = file_name(&path);

        let group = link_name(path.join("iommu_group")).and_then(|name| name.parse().ok());
        let made_up = fs::read_to_string(path.join("iommu_group/name"))
            .is_ok_and(|name| name.trim() == "vfio-noiommu");
        let Some(group) = group.filter(|_| !made_up) else {
            return Err(AssignError::NoIommu(address));
        };
        let driver = link_name(path.join("driver")).unwrap_or_else(|| "no driver".into());
        if !is_vfio_driver(&driver) {
            return Err(AssignError::NotOnVfio { address, driver });
        }
        Ok(Self { path, address, group })
    }

    /// Bridges are left out: they cannot be assigned, and make no DMA of their own.
    fn group_members(&self) -> Result<Vec<String>, AssignError> {
        let folder = self.path.join("iommu_group/devices");
        let paths = fs::read_dir(&folder)
            .and_then(|entries| {
                entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>()
            })
            .map_err(|error| AssignError::Access { path: folder.display().to_string(), error })?;
        Ok(paths.iter().filter(|path| !is_bridge(path)).map(|path| file_name(path)).collect())
    }
}

/// The devices by IOMMU group, in the order given. Every group must be there whole.
pub fn whole_groups(paths: &[&Path]) -> Result<Vec<Vec<HostDevice>>, AssignError> {
    let mut groups: Vec<Vec<HostDevice>> = Vec::new();
    for path in paths {
        let device = HostDevice::find(path)?;
        match groups.iter_mut().find(|group| group[0].group == device.group) {
            Some(group) if group.iter().any(|other| other.address == device.address) => {
                return Err(AssignError::Repeated(device.address));
            }
            Some(group) => group.push(device),
            None => groups.push(vec![device]),
        }
    }
    for group in &groups {
        let mut missing = group[0].group_members()?;
        missing.retain(|address| group.iter().all(|device| device.address != *address));
        if !missing.is_empty() {
            missing.sort();
            let HostDevice { address, group, .. } = group[0].clone();
            return Err(AssignError::PartialGroup { address, group, missing: missing.join(", ") });
        }
    }
    Ok(groups)
}

/// The device's own file, which it has only if the kernel offers it to iommufd.
pub fn device_file(device: &Path) -> Option<PathBuf> {
    let folder = fs::read_dir(device.join("vfio-dev")).ok()?.next()?.ok()?.path();
    folder.join("dev").exists().then(|| Path::new("/dev/vfio/devices").join(file_name(&folder)))
}

/// VFIO itself refuses a host without interrupt remapping, unless it was told not to.
pub fn interrupts_are_unsafe() -> bool {
    let waived = ["vfio_iommu_type1", "iommufd"].iter().any(|module| {
        fs::read_to_string(format!("/sys/module/{module}/parameters/allow_unsafe_interrupts"))
            .map_or_else(|error| error.kind() != ErrorKind::NotFound, |value| value.trim() == "Y")
    });
    waived && !interrupts_are_remapped()
}

pub fn interrupts_are_remapped() -> bool {
    // Remapped interrupt chips are named IR-IO-APIC, IR-PCI-MSI and so on.
    fs::read_to_string("/proc/interrupts").is_ok_and(|table| table.contains(" IR-"))
}
