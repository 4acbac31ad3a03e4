//! The virtio-iommu device. A request passes through these files in order:
//! `device` (the queue), `request` (decoding), `service` (the reply), `domains` (the rules),
//! `container` (the host's budget), and then a [`HostIommu`](crate::host_iommu::HostIommu).
//! A trapped register comes in through `registers`.

mod container;
mod device;
mod domains;
mod groups;
mod ledger;
mod map_queue;
mod mappings;
mod probe;
mod refusal;
mod registers;
mod request;
mod service;
mod software;
pub mod status;
pub mod wire;

pub use device::{Iommu, IommuConfig};
pub use groups::{Endpoint, MAX_ENDPOINTS, Trap};
pub use refusal::Refusal;
