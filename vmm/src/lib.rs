//! The `ringfence` program. It is a library so that fuzzers and the benchmark can reach into it.
//!
//! Each folder imports only from those that are declared before it. `ci/check-layers` enforces that.

use std::process::ExitCode;

mod process;

mod host;

mod config;

mod confine;

mod tenant;

mod api;

mod engines;

mod cli;

pub use host::probe;

/// The fuzzers' entry points. Each is defined beside the code that it feeds.
#[cfg(feature = "fuzz")]
pub mod fuzz {
    pub use crate::api::fuzz::control_api;
    pub use crate::config::fuzz::tenant_file;
    pub use crate::engines::cloud_hypervisor::fuzz::fleet_api;
    pub use crate::engines::embedded::fuzz::{disk, pci};
    pub use crate::host::fuzz::kernel_log;
    pub use crate::tenant::snapshot::fuzz::snapshot;
}

/// ringfence calls `end_process` when nothing less would stop a guest or its DMA.
pub fn main(end_process: fn(i32) -> !) -> ExitCode {
    process::outcome::END_PROCESS.get_or_init(|| end_process);
    let cli = cli::Cli::from_arguments(std::env::args_os().collect());
    process::logging::start(cli.log_level());
    let code = cli.execute();
    process::logging::flush();
    code
}
