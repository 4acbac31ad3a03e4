//! The virtio-iommu device, driven through its queue, over a host IOMMU that is a table.

mod driver;
mod fake_host;
mod hostile;
mod model;
mod spec;
mod traps;
