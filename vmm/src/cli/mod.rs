//! The command line.

use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};
use log::LevelFilter;

mod run;
mod status;

/// Runs KVM guests whose assigned NICs can reach only the memory that a policy allows.
#[derive(Parser)]
#[command(name = "ringfence", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log more; repeat for still more
    #[arg(short, action = ArgAction::Count, global = true)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    Status(status::Status),
}

impl Cli {
    pub fn log_level(&self) -> LevelFilter {
        match self.verbose {
            0 => LevelFilter::Warn,
            1 => LevelFilter::Info,
            _ => LevelFilter::Debug,
        }
    }

    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self.command {
            Command::Run(run) => run.execute(),
            Command::Status(status) => status.execute(),
        }
    }
}
