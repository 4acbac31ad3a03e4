//! The host itself: what it has to offer, its devices and disks, and its kernel's reports.

pub mod checks;
pub mod device;
pub mod disk;
pub mod fault_reader;
pub mod faults;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod handover;
mod kernel_log;
mod namespaces;
pub mod probe;
mod routes;
pub mod spare_memory;
pub mod stale_data;
pub mod statistics;
