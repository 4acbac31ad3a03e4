//! Every policy beside no protection and other virtual IOMMUs, under the papers' workloads: by the
//! clock, or by the meter's count of their work. docs/benchmark.md has the method.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;
use serde::Serialize;
use serde::de::DeserializeOwned;

mod chart;
mod contender;
mod copies;
mod density;
mod disk;
mod markdown;
mod meter;
mod moving;
mod operating;
mod plan;
mod running;
mod statistics;
mod timed;
mod workload;

#[derive(Parser)]
#[command(args_override_self = true)]
enum Command {
    /// Runs the timed trials for one kind of device and one number of vCPUs.
    Time(Box<timed::Rounds>),
    /// Writes summary.json, summary.md and chart.svg from files of trials.
    ReportTimes {
        #[arg(long)]
        into: PathBuf,
        #[arg(required = true)]
        trials: Vec<PathBuf>,
    },
    /// Has the lab's emulator count the work, for one kind of device.
    Meter(Box<meter::Run>),
    /// Turns those counts into a profile by function.
    Profile(meter::Profiling),
    /// Writes the summary and the charts of a folder of profiles.
    ReportWork {
        #[arg(long)]
        into: PathBuf,
        /// An earlier folder, to compare with.
        #[arg(long)]
        base: Option<PathBuf>,
    },
    /// Checks that a profile shows the ballast's work, and nothing else.
    Prove { profile: PathBuf },
    /// Times a switch of policy, and `ringfence list`.
    Operating,
    /// Times a migration and an upgrade.
    Moving(moving::Moving),
    /// Runs more tenants than the host has memory for, and draws what they hold.
    Density {
        #[arg(long)]
        chart: PathBuf,
    },
    /// Times a copied byte on this machine.
    Copies,
    /// Runs a disk's workload in a guest.
    Disk(disk::Job),
}

fn read_json<T: DeserializeOwned>(path: &Path) -> T {
    let bytes = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    serde_json::from_slice(&bytes).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn write_json(path: &Path, value: &impl Serialize) {
    fs::write(path, serde_json::to_vec(value).unwrap()).unwrap();
}

fn main() {
    match Command::parse() {
        Command::Time(rounds) => rounds.run(),
        Command::ReportTimes { into, trials } => timed::report(&into, &trials),
        Command::Meter(run) => run.run(),
        Command::Profile(profiling) => profiling.run(),
        Command::ReportWork { into, base } => meter::report(&into, base.as_deref()),
        Command::Prove { profile } => meter::prove(&read_json(&profile)),
        Command::Operating => operating::run(),
        Command::Moving(moving) => moving.run(),
        Command::Density { chart } => density::run(&chart),
        Command::Copies => copies::run(),
        Command::Disk(job) => job.run(),
    }
}
