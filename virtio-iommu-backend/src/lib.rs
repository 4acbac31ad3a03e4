//! ringfence's devices: a virtio-iommu and the assigned devices behind it, as PCI functions
//! that any engine can present to a guest.

pub mod backing;
pub mod host_iommu;
pub mod iommu;
pub mod pci;
pub mod ram;
pub mod rate_limit;
pub mod trapped;
pub mod vfio;
pub mod virtio;
pub mod watch;
pub mod written;
