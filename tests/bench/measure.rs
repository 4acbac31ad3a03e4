//! The order of the trials.

use std::net::Ipv4Addr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use ringfence_lab::host;

use crate::contender::{BASELINE, CONTENDERS, Contender, Vmm};
use crate::pace::Paces;
use crate::record::{Record, Trial};
use crate::running::{MEMORY_MIB, Running};
use crate::{requests, workload};

const LAUNCHES: usize = 3;

#[derive(clap::Args)]
pub struct Plan {
    #[arg(long)]
    pub kernel: String,
    #[arg(long)]
    pub initramfs: String,
    /// PCI addresses of like NICs on vfio-pci. With fewer than contenders, each round boots anew.
    #[arg(long, required = true, value_delimiter = ',')]
    pub devices: Vec<String>,
    /// The guest's module for them.
    #[arg(long)]
    pub driver: String,
    #[arg(long)]
    pub peer: Ipv4Addr,
    /// The guests take one for each device, from this on.
    #[arg(long)]
    pub first_address: Ipv4Addr,
    #[arg(long)]
    pub vcpus: usize,
    /// A guest, its VMM and its interrupts get as many of these as it has vCPUs. A poller gets the next.
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    pub host_cpus: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_values = workload::names(),
        action = clap::ArgAction::Set, value_parser = PossibleValuesParser::new(workload::names()))]
    pub workloads: Vec<String>,
    /// Beside the baseline, only contenders whose names contain one of these.
    #[arg(long, value_delimiter = ',', default_value = "")]
    only: Vec<String>,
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
    pub seconds: u8,
    /// Also times launches with this much RAM, in MiB.
    #[arg(long, value_delimiter = ',')]
    launch_sizes: Vec<u32>,
    #[arg(long)]
    emulated: bool,
    #[arg(long)]
    out: PathBuf,
}

impl Plan {
    pub fn guest_cpus(&self) -> String {
        let cpus = self.host_cpus.get(..self.vcpus).expect("give one of --host-cpus for each vCPU");
        Vec::from_iter(cpus.iter().map(usize::to_string)).join(",")
    }

    pub fn spare_cpu(&self) -> Option<&usize> {
        self.host_cpus.get(self.vcpus)
    }

    fn contenders(&self) -> Vec<&'static Contender> {
        let has_cloud_hypervisor = host::external("CLOUD_HYPERVISOR").is_some();
        let has_profile = ["igb", "igbvf", "e1000e"].contains(&&*self.driver);
        let can_run = |it: &&Contender| match it.vmm {
            Vmm::CloudHypervisor => has_cloud_hypervisor,
            _ if it.polls() => self.spare_cpu().is_some(),
            Vmm::Ringfence(policy) => has_profile || !policy.starts_with("software"),
            Vmm::Qemu => true,
        };
        let is_wanted = |it: &&Contender| {
            let is_named = self.only.iter().any(|part| it.name.contains(part));
            it.name == BASELINE || is_named && (!self.targets_only || it.is_part_of_a_target())
        };
        CONTENDERS.iter().filter(can_run).filter(is_wanted).collect()
    }

    /// The first attempt on an undisturbed machine, or else the least disturbed. Its own speed plays
    /// no part in the choice, and a failure always counts.
    fn steady_trial(
        &self,
        guest: &mut Running,
        workload: &str,
        round: u32,
        paces: &mut Paces,
    ) -> Trial {
        let mut disturbed = Vec::new();
        loop {
            let trial = guest.trial(workload, round);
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
            let (guest, launched) = Running::launch(self, contender, slot, MEMORY_MIB);
            eprintln!("{}: up in {:.1} s", contender.name, launched.seconds_to_first_packet);
            record.launches.push(launched);
            guests.push(guest);
        }
        for &round in [0].iter().chain(rounds) {
            eprintln!("round {round} of {}", self.rounds);
            for workload in &self.workloads {
                fastrand::shuffle(&mut guests);
                for mut guest in std::mem::take(&mut guests) {
                    let trial = self.steady_trial(&mut guest, workload, round, paces);
                    if let Some(failure) = &trial.failure {
                        eprintln!("{workload} failed on {}: {failure}", trial.contender);
                        guest = guest.relaunch();
                    }
                    guests.push(guest);
                    record.trials.extend((round > 0).then_some(trial));
                }
            }
            std::fs::write(&self.out, serde_json::to_vec(record).unwrap()).unwrap();
        }
        guests.into_iter().for_each(Running::end);
    }

    fn time_launches(&self, record: &mut Record) {
        let compared =
            CONTENDERS.iter().filter(|it| ["direct-map", "persistent"].contains(&it.name));
        for &memory_mib in self.launch_sizes.repeat(LAUNCHES).iter() {
            for contender in compared.clone() {
                record.launches.push(Running::launch(self, contender, 0, memory_mib).1);
            }
        }
    }

    pub fn run(&self) {
        let mut record = Record {
            emulated: self.emulated,
            driver: self.driver.clone(),
            vcpus: self.vcpus,
            seconds: self.seconds,
            requests: requests::measure(&self.devices[0]),
            launches: Vec::new(),
            trials: Vec::new(),
        };
        self.time_launches(&mut record);
        let (mut contenders, rounds) = (self.contenders(), Vec::from_iter(1..=self.rounds));
        let all_fit = contenders.len() <= self.devices.len();
        let mut paces = Paces::default();
        for rounds in rounds.chunks(if all_fit { self.rounds_per_boot.get() } else { 1 }) {
            fastrand::shuffle(&mut contenders);
            for heat in contenders.chunks(self.devices.len()) {
                self.heat(heat, rounds, &mut paces, &mut record);
            }
        }
    }
}
