//! A device behind the IOMMU, as an engine hands it in.

use std::sync::Arc;

use ringfence_policies::Trapping;

use crate::host_iommu::DmaGate;
use crate::iommu::wire;
use crate::trapped::TrappedDevice;

#[derive(Clone)]
pub struct Endpoint {
    /// The device's guest PCI address: bus << 8 | device << 3 | function.
    pub id: u32,
    /// What status and logs call it.
    pub name: String,
    /// The device's PCI ids, such as `8086:10c9`.
    pub model: String,
    pub gate: Arc<dyn DmaGate>,
    /// The guest sees no IOMMU in front of it, and it reaches all RAM.
    pub hidden: bool,
    /// If it has a profile.
    pub trapped: Option<Arc<TrappedDevice>>,
}

impl Endpoint {
    pub fn new(id: u32, name: String, gate: Arc<dyn DmaGate>) -> Self {
        Self { id, name, model: String::new(), gate, hidden: false, trapped: None }
    }

    /// The kinds of access that a map may have if it waits for a doorbell.
    pub(in crate::iommu) fn queued_access(&self) -> u32 {
        match self.trapped.as_ref().and_then(|trapped| trapped.trapping()) {
            Some(Trapping::Doorbells) => wire::MAP_F_READ | wire::MAP_F_WRITE,
            Some(Trapping::ReceiveDoorbells) => wire::MAP_F_WRITE,
            _ => 0,
        }
    }
}
