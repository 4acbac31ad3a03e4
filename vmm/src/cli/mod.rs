//! The command line.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};
use log::LevelFilter;

use crate::outcome::Ending;

mod arguments;
mod device;
mod events;
mod exporter;
mod host;
mod list;
mod manual;
mod output;
mod policy;
mod probe;
mod run;
mod serve;
mod status;
mod stop;
mod systemd;
mod top;

use output::Output;

/// Runs KVM guests whose assigned NICs can reach only the memory that a policy allows.
#[derive(Parser)]
#[command(
    name = "ringfence",
    version,
    after_help = "\
Example:
  ringfence host check && ringfence run --config t1.toml

Exit codes: 0 done, 1 failed, 2 bad usage, 3 refused and nothing changed, 4 timed out."
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// Log more; repeat for still more
    #[arg(short, action = ArgAction::Count, global = true)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    Serve(serve::Serve),
    List(list::List),
    Status(status::Status),
    Stop(stop::Stop),
    Top(top::Top),
    Events(events::Events),
    Policy(policy::Policy),
    Exporter(exporter::Exporter),
    Host(host::Host),
    Device(device::DeviceCommand),
    Manual(manual::Manual),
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

    pub fn execute(self) -> ExitCode {
        let output = Output { json: self.json };
        let result = match self.command {
            Command::Run(run) => run.execute(output).map(ExitCode::from),
            Command::Serve(it) => it.execute(output).map(Into::into),
            Command::List(it) => it.execute(output).map(Into::into),
            Command::Status(it) => it.execute(output).map(Into::into),
            Command::Stop(it) => it.execute(output).map(Into::into),
            Command::Top(it) => it.execute(output).map(Into::into),
            Command::Events(it) => it.execute().map(Into::into),
            Command::Policy(it) => it.execute(output).map(Into::into),
            Command::Exporter(it) => it.execute(output).map(Into::into),
            Command::Host(it) => it.execute(output).map(Into::into),
            Command::Device(it) => it.execute(output).map(Into::into),
            Command::Manual(it) => it.execute().map(Into::into),
        };
        result.unwrap_or_else(|error| report(&error, output).into())
    }
}

fn report(error: &anyhow::Error, output: Output) -> Ending {
    let (ending, reason) = (Ending::of(error), format!("{error:#}"));
    if error.is::<crate::outcome::ReportedElsewhere>() {
        return ending;
    }
    // Whoever read the output has had enough, as `head` does.
    if error.chain().count() == 1
        && error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
    {
        return ending;
    }
    eprintln!("ringfence: {}", output::plain(&reason));
    if output.json {
        // The message has gone to the other stream already.
        let _ =
            output.print(&serde_json::json!({ "outcome": ending, "reason": reason }), String::new);
    }
    ending
}
