//! Every policy beside no protection and other virtual IOMMUs, under the papers' workloads.
//! docs/benchmark.md has the method.

use std::fs;
use std::path::PathBuf;

use clap::Parser;

mod chart;
mod contender;
mod counts;
mod measure;
mod pace;
mod record;
mod requests;
mod running;
mod scaling;
mod statistics;
mod summary;
mod tables;
mod workload;

#[derive(Parser)]
#[command(args_override_self = true)]
enum Command {
    /// Runs the trials for one NIC and one number of vCPUs.
    Measure(Box<measure::Plan>),
    /// Writes summary.json, summary.md and chart.svg from files of trials.
    Report {
        #[arg(long)]
        into: PathBuf,
        #[arg(required = true)]
        trials: Vec<PathBuf>,
    },
}

fn main() {
    match Command::parse() {
        Command::Measure(plan) => plan.run(),
        Command::Report { into, trials } => {
            let read = |path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
            let setups: Vec<_> = trials.iter().map(|it| summary::Setup::of(&read(it))).collect();
            let tables = tables::of(&setups);
            print!("{tables}");
            fs::write(into.join("summary.md"), tables).unwrap();
            fs::write(into.join("summary.json"), serde_json::to_vec(&setups).unwrap()).unwrap();
            fs::write(into.join("chart.svg"), chart::of(&setups[0])).unwrap();
        }
    }
}
