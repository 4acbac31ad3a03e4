//! A guest that is stopped between its trials, so that it takes no time from the others.

use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};

use super::counts::{self, Counts};
use super::pace;
use super::record::Trial;
use crate::contender::Contender;
use crate::plan::Plan;
use crate::running::{Launched, MEMORY_MIB, Running};
use crate::workload::{Kind, Length, Workload};

pub struct Waiting<'a> {
    running: Running<'a>,
    pub workloads: Vec<&'static Workload>,
    slot: usize,
    processes: Vec<u32>,
    kvm_folder: PathBuf,
    /// Those that only traffic changes, and that are too slow to read before each trial too.
    traffic_counts: Counts,
}

impl<'a> Waiting<'a> {
    pub fn launch(plan: &'a Plan, contender: &'static Contender, slot: usize) -> (Self, Launched) {
        let workloads = plan.workloads(contender, |kind| {
            matches!(kind, Kind::Basic | Kind::Application | Kind::Disk)
        });
        let (running, launched) = Running::launch(plan, contender, slot, &workloads, MEMORY_MIB);
        let processes = running.processes();
        let (kvm_folder, traffic_counts) = (counts::kvm_folder(&processes), Counts::default());
        let waiting = Self { running, workloads, slot, processes, kvm_folder, traffic_counts };
        waiting.signal(Signal::STOP);
        (waiting, launched)
    }

    fn signal(&self, signal: Signal) {
        for &pid in &self.processes {
            // A guest that failed its trial may have ended.
            let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
        }
    }

    fn read_traffic_counts(&mut self) -> Counts {
        let mut now = Counts::default();
        now.0.extend(self.running.packets().map(|packets| ("packets".into(), packets)));
        self.running.status().inspect(|status| now.add_tenant(status));
        let earlier = std::mem::replace(&mut self.traffic_counts, now);
        self.traffic_counts.since(&earlier)
    }

    pub fn trial(&mut self, workload: &Workload, seconds: u8, round: u32) -> Trial {
        self.signal(Signal::CONT);
        // The guest's overdue timers run before it answers.
        self.running.guest.sh(":");
        self.running.prepare_for(workload);
        let before = Counts::of_processes(&self.processes, &self.kvm_folder);
        let (result, pace) = pace::during(self.running.plan.host_cpus[0], || {
            self.running.load(workload, Length::Seconds(seconds))
        });
        let (mut counts, mut pinned_bytes) = (Counts::default(), 0);
        // After a failure, the guest may be gone.
        if result.is_ok() {
            counts = Counts::of_processes(&self.processes, &self.kvm_folder).since(&before);
            counts.0.extend(self.read_traffic_counts().0);
            pinned_bytes = self.running.pinned_bytes();
        }
        self.signal(Signal::STOP);
        Trial {
            contender: self.running.contender.name.into(),
            workload: workload.name.into(),
            round,
            failure: result.as_ref().err().cloned(),
            speed: result.unwrap_or_default(),
            pace,
            counts,
            pinned_bytes,
        }
    }

    /// For after a failed trial, which the guest may not have survived.
    pub fn relaunch(self) -> Self {
        let (plan, contender, slot) = (self.running.plan, self.running.contender, self.slot);
        self.signal(Signal::CONT);
        drop(self);
        Self::launch(plan, contender, slot).0
    }

    pub fn end(self) {
        self.signal(Signal::CONT);
        self.running.guest.assert_no_kernel_warning();
    }
}
