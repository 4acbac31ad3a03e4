//! What a run measures and on what, by the clock or by the meter.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use ringfence_policies::nic::PROFILES;

use crate::contender::{BASELINE, CONTENDERS, Contender, Driver};
use crate::workload::{Kind, WORKLOADS, Workload};

#[derive(clap::Args)]
pub struct Plan {
    #[arg(long, default_value = "ringfence")]
    pub ringfence: String,
    #[arg(long)]
    pub kernel: String,
    #[arg(long)]
    pub initramfs: String,
    /// PCI addresses of like NICs, or of NVMe disks, on vfio-pci.
    #[arg(long, required = true, value_delimiter = ',')]
    pub devices: Vec<String>,
    /// Needed for disks outside the lab.
    #[arg(long)]
    overwrite_disks: bool,
    /// The guest's module for them.
    #[arg(long)]
    pub driver: String,
    #[arg(long)]
    pub peer: Ipv4Addr,
    /// The guests take one for each device, from this on.
    #[arg(long)]
    pub first_address: Ipv4Addr,
    #[arg(long, default_value_t = 1)]
    pub vcpus: usize,
    /// A guest, its VMM and its interrupts get as many of these as it has vCPUs. A poller gets the next.
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    pub host_cpus: Vec<usize>,
    #[arg(long, value_delimiter = ',', action = clap::ArgAction::Set, value_parser = Workload::named)]
    workloads: Vec<&'static Workload>,
    /// Beside the baseline, only contenders with one of these names, or else with such a part in theirs. Dots can stand between words.
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Also times launches with this much RAM, in MiB.
    #[arg(long, value_delimiter = ',')]
    pub launch_sizes: Vec<u32>,
    #[arg(long)]
    pub emulated: bool,
    #[arg(long)]
    pub out: PathBuf,
}

fn is_meant(contender: &Contender, word: &str) -> bool {
    let dotted = |name: &str| name.replace(", ", ".").replace(' ', ".");
    let (name, word) = (dotted(contender.name), dotted(word));
    let is_whole_name = CONTENDERS.iter().any(|it| dotted(it.name) == word);
    if is_whole_name { name == word } else { name.contains(&word) }
}

impl Plan {
    pub fn has_disks(&self) -> bool {
        self.driver == "nvme"
    }

    pub fn refuse_to_destroy_data(&self) {
        assert!(
            !self.has_disks() || self.emulated || self.overwrite_disks,
            "this would destroy the data on {}; if you can spare it, give --overwrite-disks",
            self.devices.join(" and ")
        );
    }

    pub fn guest_cpus(&self) -> String {
        let cpus = self.host_cpus.get(..self.vcpus).expect("give one of --host-cpus for each vCPU");
        Vec::from_iter(cpus.iter().map(usize::to_string)).join(",")
    }

    pub fn spare_cpu(&self) -> Option<&usize> {
        self.host_cpus.get(self.vcpus)
    }

    /// Those that `--only` names, or else the usual ones.
    pub fn contenders(&self, is_usual: impl Fn(&Contender) -> bool) -> Vec<&'static Contender> {
        for word in &self.only {
            assert!(
                CONTENDERS.iter().any(|it| is_meant(it, word)),
                "no contender is called {word}"
            );
        }
        let is_wanted = |it: &&Contender| match &self.only[..] {
            _ if it.name == BASELINE => true,
            [] => is_usual(it),
            words => words.iter().any(|word| is_meant(it, word)),
        };
        let mut wanted = Vec::from_iter(CONTENDERS.iter().filter(is_wanted));
        if wanted.iter().any(|it| it.needs_cloud_hypervisor())
            && std::env::var_os("CLOUD_HYPERVISOR").is_none()
        {
            eprintln!(
                "SKIPPED without CLOUD_HYPERVISOR: the contenders that need cloud-hypervisor"
            );
            wanted.retain(|it| !it.needs_cloud_hypervisor());
        }
        let has_profile = PROFILES.iter().any(|it| it.name == self.driver);
        wanted
            .retain(|it| has_profile || !it.policy().is_some_and(|it| it.starts_with("software")));
        wanted.retain(|it| !it.polls() || self.spare_cpu().is_some());
        wanted
    }

    /// Those that `--workloads` names, or else the usual ones, as far as the contender can run them.
    pub fn workloads(
        &self,
        who: &Contender,
        is_usual: impl Fn(Kind) -> bool,
    ) -> Vec<&'static Workload> {
        let is_wanted = |it: &&Workload| match &self.workloads[..] {
            [] => is_usual(it.kind),
            named => named.iter().any(|named| named.name == it.name),
        };
        let can_run = |it: &&Workload| {
            it.needs_a_disk() == self.has_disks()
                && (it.kind != Kind::Forwarding || self.devices.len() > 1)
                && (it.kind != Kind::DiskInUserSpace || who.driver != Driver::None)
        };
        WORKLOADS.iter().filter(is_wanted).filter(can_run).collect()
    }
}

#[test]
fn a_whole_name_means_one_contender_and_a_part_means_all_that_have_it() {
    let meant =
        |word| Vec::from_iter(CONTENDERS.iter().filter(|it| is_meant(it, word)).map(|it| it.name));
    assert_eq!(meant("bounce"), ["bounce"]);
    assert_eq!(meant("shared.strict"), ["shared, strict"]);
    assert_eq!(meant("QEMU"), ["QEMU, lazy", "QEMU, strict"]);
}
