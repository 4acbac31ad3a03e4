//! The fuzzers' ways in. Each stands beside the code that it feeds.

pub use crate::cloud_hypervisor::fuzz::fleet_api;
pub use crate::control::fuzz::control_api;
pub use crate::embedded::fuzz::{disk, pci};
pub use crate::host::fuzz::kernel_log;
pub use crate::tenant_file::fuzz::tenant_file;
