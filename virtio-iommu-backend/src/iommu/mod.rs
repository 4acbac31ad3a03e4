//! The virtio-iommu device. A request passes through these files in order:
//! `device` (the queue), `request` (decoding), `service` (the reply), `domains` (the rules),
//! `container` (the host's budget), and then a [`HostIommu`](crate::host_iommu::HostIommu).

mod container;
mod device;
mod domains;
mod groups;
mod mappings;
mod probe;
mod refusal;
mod request;
mod service;
pub mod status;
pub mod wire;

pub use device::{Iommu, IommuConfig};
pub use groups::{Endpoint, MAX_ENDPOINTS};
pub use refusal::Refusal;
