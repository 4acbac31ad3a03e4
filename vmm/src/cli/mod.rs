//! The command line.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};
use log::LevelFilter;

mod arguments;
mod run;
mod serve;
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
    Serve(serve::Serve),
    Status(status::Status),
}

impl Cli {
    /// Exits with a usage message if they make no sense.
    pub fn from_arguments(arguments: Vec<OsString>) -> Self {
        let sorted = arguments::sort(arguments);
        let mut cli = Self::parse_from(sorted.own);
        if let Command::Run(run) = &mut cli.command {
            (run.passed_on, run.standing_in) = (sorted.passed_on, sorted.standing_in);
        }
        cli
    }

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
            Command::Serve(serve) => serve.execute(),
            Command::Status(status) => status.execute(),
        }
    }
}
