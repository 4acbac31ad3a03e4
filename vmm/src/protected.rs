//! A tenant's assigned devices and the IOMMU in front of them, whichever engine presents them.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use ringfence_backend::iommu::{Endpoint, Iommu, IommuConfig};
use ringfence_backend::pci::PciFunction;
use ringfence_backend::vfio::{self, AssignedDevice};

use crate::flags::DeviceFlag;
use crate::slots::{PciAddress, Slots};

/// Engines fill the bus from slot 1, so these leave a NIC's name alone when a disk is added.
pub const IOMMU_SLOT: u8 = 15;
const FIRST_DEVICE_SLOT: u8 = 16;

pub struct ProtectedDevice {
    pub device: Arc<AssignedDevice>,
    pub address: PciAddress,
    pub behind_iommu: bool,
}

pub struct Protected {
    pub iommu: Arc<Iommu>,
    pub devices: Vec<ProtectedDevice>,
}

fn flag_of<'a>(device: &AssignedDevice, flags: &'a [DeviceFlag]) -> Option<&'a DeviceFlag> {
    let resolve = |path: &Path| path.canonicalize().ok();
    flags.iter().find(|flag| resolve(&flag.path) == resolve(&device.host().path))
}

impl Protected {
    /// Opens the devices with their DMA blocked.
    pub fn open(
        flags: &[DeviceFlag],
        config: IommuConfig,
        slots: &mut Slots,
    ) -> anyhow::Result<Self> {
        let paths: Vec<_> = flags.iter().map(|flag| flag.path.as_path()).collect();
        let mut protected = Self { iommu: Arc::new(Iommu::new(config)), devices: Vec::new() };
        for group in vfio::open(&paths)? {
            let mut endpoints = Vec::new();
            // As functions of one slot, a group's devices are one group to the guest too.
            let mut previous: Option<PciAddress> = None;
            for device in group.devices {
                let name = device.host().address.clone();
                let flag = flag_of(&device, flags).with_context(|| format!("{name} is gone"))?;
                let address = match (flag.slot, previous.filter(|last| last.function() < 7)) {
                    (Some(slot), _) => PciAddress::new(slot, 0),
                    (None, Some(last)) => PciAddress(last.0 + 1),
                    (None, None) => PciAddress::new(slots.take(FIRST_DEVICE_SLOT)?, 0),
                };
                previous = Some(address);
                let (id, gate) = (address.0.into(), device.clone());
                endpoints.push(Endpoint { id, name, gate, hidden: !flag.iommu });
                protected.devices.push(ProtectedDevice {
                    device,
                    address,
                    behind_iommu: flag.iommu,
                });
            }
            protected.iommu.add_group(Box::new(group.iommu), endpoints)?;
        }
        Ok(protected)
    }

    /// Stops all DMA, as before a reboot.
    pub fn reset_devices(&self) {
        self.devices.iter().for_each(|protected| protected.device.reset());
    }
}
