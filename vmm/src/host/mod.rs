//! The host itself: what it has to offer, its devices and disks, and its kernel's reports.

pub mod checks;
pub mod device;
pub mod disk;
pub mod fault_reader;
pub mod faults;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod handover;
pub mod huge_pages;
mod kernel_log;
pub mod lease;
pub mod mac;
pub mod namespaces;
mod netlink;
pub mod numa;
pub mod probe;
mod routes;
pub mod spare_memory;
pub mod stale_data;
pub mod statistics;
pub mod virtual_functions;
