//! The virtio-iommu device, driven through its queue, over a host IOMMU that is a table.

mod bounds;
mod choosing;
mod copying;
mod edges;
mod fail_nth;
mod giving_back;
mod hostile;
mod limits;
mod map_queues;
mod model;
mod operating;
mod polling;
mod sleeping;
mod software;
mod spec;
mod switching;
mod traps;
