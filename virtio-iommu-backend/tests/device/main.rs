//! The virtio-iommu device, driven through its queue, over a host IOMMU that is a table.

mod bounds;
mod fail_nth;
mod hostile;
mod map_queues;
mod model;
mod polling;
mod software;
mod spec;
mod switching;
mod traps;
