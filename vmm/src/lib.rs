//! The `ringfence` program. It is a library so that fuzzers and the benchmark can reach into it.

use std::io::Write;
use std::process::ExitCode;

mod cli;
mod cloud_hypervisor;
mod config_text;
mod console_log;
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
mod metrics;
mod outcome;
mod policy_choice;
pub mod probe;
mod protected;
mod rlimits;
mod sandbox;
mod slots;
mod tenant_file;

/// `end_process` is for when nothing less stops a guest or its DMA.
pub fn main(end_process: fn(i32) -> !) -> ExitCode {
    outcome::END_PROCESS.get_or_init(|| end_process);
    let cli = cli::Cli::from_arguments(std::env::args_os().collect());
    // Other crates log what a guest makes them do, without a rate limit.
    env_logger::Builder::new()
        .filter_module("ringfence", cli.log_level())
        // The carriage return is for a terminal that the guest's console has made raw.
        .format(|out, record| {
            let end = if rustix::termios::isatty(std::io::stderr()) { "\r" } else { "" };
            writeln!(out, "ringfence: {}{end}", record.args())
        })
        .init();

    cli.execute()
}
