//! The virtio-iommu device, driven through its queue, over a host IOMMU that is a table.

mod driver;
mod fake_host;
mod fake_nic;
mod hostile;
mod map_queues;
mod model;
mod polling;
mod software;
mod spec;
mod switching;
mod traps;
