//! The `ringfence` program. It is a library so that fuzzers and the benchmark can reach into it.

use std::process::ExitCode;

mod balloon;
mod boot_files;
mod cli;
mod cloud_hypervisor;
mod config_text;
mod console;
mod control;
mod disk_file;
mod embedded;
mod environment;
mod export;
mod file_lock;
mod flags;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod host;
mod host_config;
mod life;
mod line_queue;
mod logging;
mod metrics;
mod outcome;
mod own_user;
mod policy_choice;
pub mod probe;
mod protected;
mod rlimits;
mod sandbox;
mod signals;
mod slots;
mod spelling;
mod systemd;
mod tenant_file;

/// `end_process` is for when nothing less stops a guest or its DMA.
pub fn main(end_process: fn(i32) -> !) -> ExitCode {
    outcome::END_PROCESS.get_or_init(|| end_process);
    let cli = cli::Cli::from_arguments(std::env::args_os().collect());
    logging::start(cli.log_level());
    let code = cli.execute();
    logging::flush();
    code
}
