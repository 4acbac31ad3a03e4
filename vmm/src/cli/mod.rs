//! The command line.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
use log::LevelFilter;

use crate::engines::cloud_hypervisor::move_parent_when_told;
use crate::process::outcome::Ending;

mod arguments;
mod console;
mod copying;
mod device;
mod events;
mod exporter;
mod host;
mod kata;
mod list;
mod manual;
mod moving;
mod nics;
mod output;
mod plugging;
mod policy;
mod power;
mod probe;
mod resize;
mod run;
mod serve;
mod snapshot;
mod status;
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

Exit codes: 0 done, 1 failed, 2 bad usage, 3 refused and nothing changed, 4 timed out.
`run` and `wait` also pass on a code that the guest gives."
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
    Console(console::Console),
    Logs(console::Logs),
    Wait(power::Wait),
    Stop(power::Stop),
    Reboot(power::Reboot),
    Pause(power::Pause),
    Resume(power::Resume),
    Resize(resize::Resize),
    Snapshot(snapshot::Snapshot),
    Migrate(moving::Migrate),
    Upgrade(moving::Upgrade),
    Top(top::Top),
    Events(events::Events),
    Policy(policy::Policy),
    Exporter(exporter::Exporter),
    Host(host::Host),
    Device(device::DeviceCommand),
    Manual(manual::Manual),
    #[command(hide = true)]
    Receive(moving::Receive),
    /// A stand-in runs this by itself
    #[command(hide = true)]
    FollowCgroup {
        leader: u32,
    },
}

impl Cli {
    /// Wherever a policy can be given, the help ends with the policies' keys.
    fn with_keys() -> clap::Command {
        let add = |command: clap::Command| {
            let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            command.after_help(format!("{examples}\n\n{}", policy::keys()))
        };
        let command = Self::command().mut_subcommand("run", add).mut_subcommand("serve", add);
        command.mut_subcommand("policy", |policy| add(policy).mut_subcommand("set", add))
    }

    /// Exits with a usage message if they make no sense.
    pub fn from_arguments(arguments: Vec<OsString>) -> Self {
        let sorted = arguments::sort(arguments);
        let matches = Self::with_keys().get_matches_from(sorted.own);
        let mut cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let Command::Run(run) = &mut cli.command {
            (run.passed_on, run.standing_in) =
                (sorted.passed_on.into_iter().collect(), sorted.standing_in);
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
            Command::Serve(it) => it.execute(output).map(ExitCode::from),
            Command::List(it) => it.execute(output).map(Into::into),
            Command::Status(it) => it.execute(output).map(Into::into),
            Command::Console(it) => it.execute().map(Into::into),
            Command::Logs(it) => it.execute(output).map(Into::into),
            Command::Wait(it) => it.execute(output).map(ExitCode::from),
            Command::Reboot(it) => it.execute(output).map(Into::into),
            Command::Pause(it) => it.execute(output).map(Into::into),
            Command::Resume(it) => it.execute(output).map(Into::into),
            Command::Resize(it) => it.execute(output).map(Into::into),
            Command::Stop(it) => it.execute(output).map(Into::into),
            Command::Snapshot(it) => it.execute(output).map(Into::into),
            Command::Migrate(it) => it.execute(output).map(Into::into),
            Command::Upgrade(it) => it.execute(output).map(Into::into),
            Command::Receive(it) => it.execute().map(Into::into),
            Command::Top(it) => it.execute(output).map(Into::into),
            Command::Events(it) => it.execute().map(Into::into),
            Command::Policy(it) => it.execute(output).map(Into::into),
            Command::Exporter(it) => it.execute(output).map(Into::into),
            Command::Host(it) => it.execute(output).map(Into::into),
            Command::Device(it) => it.execute(output).map(Into::into),
            Command::Manual(it) => it.execute().map(Into::into),
            Command::FollowCgroup { leader } => {
                move_parent_when_told(leader).map(|()| ExitCode::SUCCESS)
            }
        };
        result.unwrap_or_else(|error| report(&error, output).into())
    }
}

fn report(error: &anyhow::Error, output: Output) -> Ending {
    let (ending, reason) = (Ending::of(error), format!("{error:#}"));
    if error.is::<crate::process::outcome::ReportedElsewhere>() {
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
    log::error!("{}", output::plain(&reason));
    if output.json {
        // The message has gone to the other stream already.
        let _ =
            output.print(&serde_json::json!({ "outcome": ending, "reason": reason }), String::new);
    }
    ending
}
