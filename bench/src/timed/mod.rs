//! The benchmark by the clock: the order of its trials.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

mod counts;
mod pace;
mod record;
mod requests;
mod scaling;
mod summary;
mod tables;
mod waiting;

use pace::Paces;
use record::{Record, Trial};
use waiting::Waiting;

use crate::contender::{Contender, Part};
use crate::plan::Plan;
use crate::running::Running;
use crate::workload::{WORKLOADS, Workload};
use crate::{read_json, write_json};

const LAUNCHES: usize = 3;

#[derive(clap::Args)]
pub struct Rounds {
    /// With fewer devices than contenders, each round boots anew.
    #[command(flatten)]
    plan: Plan,
    /// Leaves out the contenders that are no part of any target.
    #[arg(long)]
    targets_only: bool,
    #[arg(long, default_value_t = 12)]
    rounds: u32,
    /// A guest's NIC and its place in memory last as long as its boot, so more rounds do not even them out.
    #[arg(long, default_value = "4")]
    rounds_per_boot: NonZeroUsize,
    /// For a trial during which the machine was slow.
    #[arg(long, default_value_t = 4)]
    attempts: u32,
    /// Of one trial.
    #[arg(long, default_value_t = 1)]
    seconds: u8,
}

impl Rounds {
    /// The first attempt on an undisturbed machine, or else the least disturbed. Its own speed plays
    /// no part in the choice, and a failure always counts.
    fn steady_trial(
        &self,
        guest: &mut Waiting,
        workload: &Workload,
        round: u32,
        paces: &mut Paces,
    ) -> Trial {
        let mut disturbed = Vec::new();
        loop {
            let trial = guest.trial(workload, self.seconds, round);
            if paces.admit(trial.pace) || round == 0 || trial.failure.is_some() {
                return trial;
            }
            disturbed.push(trial);
            if disturbed.len() >= self.attempts as usize {
                return disturbed
                    .into_iter()
                    .max_by(|left, right| left.pace.total_cmp(&right.pace))
                    .unwrap();
            }
        }
    }

    /// Boots the contenders side by side, and warms them up with one round that does not count.
    fn heat(
        &self,
        contenders: &[&'static Contender],
        rounds: &[u32],
        paces: &mut Paces,
        record: &mut Record,
    ) {
        let mut guests = Vec::new();
        for (slot, contender) in contenders.iter().enumerate() {
            let (guest, launched) = Waiting::launch(&self.plan, contender, slot);
            eprintln!("{}: up in {:.1} s", contender.name, launched.seconds_to_first_packet);
            record.launches.push(launched);
            guests.push(guest);
        }
        for &round in [0].iter().chain(rounds) {
            eprintln!("round {round} of {}", self.rounds);
            for workload in &WORKLOADS {
                fastrand::shuffle(&mut guests);
                let runs_it =
                    |guest: &Waiting| guest.workloads.iter().any(|it| it.name == workload.name);
                let taking_part: Vec<_>;
                (taking_part, guests) = guests.into_iter().partition(runs_it);
                for mut guest in taking_part {
                    let trial = self.steady_trial(&mut guest, workload, round, paces);
                    if let Some(failure) = &trial.failure {
                        eprintln!("{} failed on {}: {failure}", workload.name, trial.contender);
                        guest = guest.relaunch();
                    }
                    guests.push(guest);
                    record.trials.extend((round > 0).then_some(trial));
                }
            }
            write_json(&self.plan.out, record);
        }
        guests.into_iter().for_each(Waiting::end);
    }

    fn time_launches(&self, record: &mut Record) {
        let compared =
            ["direct-map", "persistent", "bounce"].map(|it| Contender::named(it).unwrap());
        for memory_mib in self.plan.launch_sizes.repeat(LAUNCHES) {
            for contender in compared {
                record.launches.push(Running::launch(&self.plan, contender, 0, &[], memory_mib).1);
            }
        }
    }

    pub fn run(&self) {
        self.plan.refuse_to_destroy_data();
        let mut record = Record {
            emulated: self.plan.emulated,
            driver: self.plan.driver.clone(),
            vcpus: self.plan.vcpus,
            seconds: self.seconds,
            requests: requests::measure(&self.plan.devices[0]),
            launches: Vec::new(),
            trials: Vec::new(),
        };
        self.time_launches(&mut record);
        let is_usual = |it: &Contender| {
            matches!(it.part, Part::Main | Part::Beside)
                && (!self.targets_only || it.is_part_of_a_target())
        };
        let (mut contenders, rounds) =
            (self.plan.contenders(is_usual), Vec::from_iter(1..=self.rounds));
        let all_fit = contenders.len() <= self.plan.devices.len();
        let mut paces = Paces::default();
        for rounds in rounds.chunks(if all_fit { self.rounds_per_boot.get() } else { 1 }) {
            fastrand::shuffle(&mut contenders);
            for heat in contenders.chunks(self.plan.devices.len()) {
                self.heat(heat, rounds, &mut paces, &mut record);
            }
        }
    }
}

pub fn report(into: &Path, trials: &[PathBuf]) {
    let setups = Vec::from_iter(trials.iter().map(|it| summary::Setup::of(&read_json(it))));
    let tables = tables::of(&setups);
    print!("{tables}");
    fs::write(into.join("summary.md"), tables).unwrap();
    write_json(&into.join("summary.json"), &setups);
    fs::write(into.join("chart.svg"), setups[0].chart()).unwrap();
}
