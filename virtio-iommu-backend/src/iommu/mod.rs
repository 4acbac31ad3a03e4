//! The virtio-iommu device. A request passes through these files in order:
//! `rings`, `queue`, `request` (decoding), `service` (the policy, and the reply), `domains` (the rules),
//! `host_side` and `groups` (what each device reaches), `container` (the host's budget), and then a
//! [`HostIommu`](crate::host_iommu::HostIommu).
//! A request starts at a kick in `device`, or in `poller`. A trapped register comes in through `registers`.
//! The operator comes in through `operating`, `switch` and `balloon`, and sees `board`.

mod balloon;
mod board;
mod container;
mod counters;
mod crash;
mod device;
mod domains;
pub mod events;
mod faults;
mod figures;
mod groups;
mod host_side;
mod ledger;
mod map_queue;
mod mapping;
mod mappings;
mod moving;
mod operating;
mod page_tables;
mod park;
mod poller;
mod probe;
mod queue;
mod refusal;
mod registers;
mod request;
mod rings;
mod service;
mod software;
mod spare;
pub mod status;
mod switch;
pub mod wire;

pub use balloon::BalloonConfig;
pub use crash::{Crash, CrashWatcher};
pub use device::Iommu;
pub use figures::Figures;
pub use groups::{Endpoint, MAX_ENDPOINTS};
pub use park::Likeness;
pub use refusal::Refusal;
pub use service::IommuConfig;
pub use spare::{Spare, SpareMemory};
pub use status::Outcome;
pub use switch::NO_FAULT_READER;
