//! The frontend's word on which driver a device has, on that driver's row in its table, and on its traffic.

use ringfence_policies::{BufferKind, Copying};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use crate::iommu::request::text;
use crate::iommu::status::{Flow, Traffic};
use crate::iommu::wire;
use crate::ram::GuestRam;
use crate::vfio::is_vfio_driver;

#[derive(Clone)]
pub struct Driver {
    pub name: String,
    pub row: Copying,
    pub can_park: bool,
    traffic: GuestAddress,
}

impl Driver {
    /// `None` if the device has no driver now.
    pub fn from_report(report: &wire::Driver) -> Option<Self> {
        let name = text(&report.name);
        let row = Copying {
            copied: BufferKind::from_bits(report.copied),
            in_place: BufferKind::from_bits(report.in_place & !report.copied),
            reason: text(report.reason.as_flattened()),
            maps_in_place: report.maps_in_place,
        };
        let can_park = report.flags & wire::DRIVER_F_CAN_PARK != 0;
        (!name.is_empty()).then_some(Self {
            name,
            row,
            can_park,
            traffic: GuestAddress(report.traffic_phys),
        })
    }

    /// Such a driver leaves it to a process to give the device physical addresses.
    pub fn is_uio(&self) -> bool {
        ["uio_pci_generic", "igb_uio"].contains(&&*self.name)
    }

    /// Whether a process drives the device, so that the guest's kernel sees none of its packets.
    pub fn serves_a_process(&self) -> bool {
        self.is_uio() || is_vfio_driver(&self.name)
    }

    /// `None` until the device has had a network interface that was up.
    pub fn traffic(&self, ram: &GuestRam) -> Option<Traffic> {
        let mut counted = wire::Traffic::default();
        ram.read_slice(counted.as_mut_bytes(), self.traffic).ok()?;
        let wire::Traffic { packets, bytes, drops, is_known } = counted;
        let flow =
            |way: usize| Flow { packets: packets[way], bytes: bytes[way], drops: drops[way] };
        (is_known != 0).then(|| Traffic { sent: flow(0), received: flow(1) })
    }
}
