//! A device behind the IOMMU, as an engine hands it in.

use std::sync::Arc;

use crate::host_iommu::DmaGate;
use crate::iommu::map_queue::queued_access;
use crate::trapped::TrappedDevice;

#[derive(Clone)]
pub struct Endpoint {
    /// The device's guest PCI address: bus << 8 | device << 3 | function. If it is
    /// [placed](crate::iommu::Iommu::place) elsewhere, the host goes on knowing it by this.
    pub id: u32,
    /// What status and logs call it.
    pub name: String,
    /// The device's PCI ids, such as `8086:10c9`.
    pub model: String,
    /// Its PCI base class.
    pub class: u8,
    /// The sizes of its BARs and its numbers of interrupts, which a device in its place must share.
    pub resources: String,
    /// The host's NUMA node that the device is attached to.
    pub numa_node: Option<u32>,
    pub gate: Arc<dyn DmaGate>,
    /// The guest sees no IOMMU in front of it, and it reaches all RAM.
    pub hidden: bool,
    /// The wrapper that can trap the device's registers, if the device has a profile.
    pub trapped: Option<Arc<TrappedDevice>>,
}

impl Endpoint {
    pub fn new(id: u32, name: String, gate: Arc<dyn DmaGate>) -> Self {
        let (model, class, resources) = Default::default();
        Self {
            id,
            name,
            model,
            class,
            resources,
            numa_node: None,
            gate,
            hidden: false,
            trapped: None,
        }
    }

    pub(in crate::iommu) fn queued_access(&self) -> u32 {
        queued_access(self.trapped.as_ref().and_then(|trapped| trapped.trapping()))
    }
}
