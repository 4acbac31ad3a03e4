//! A running tenant, as its control plane knows it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use ringfence_backend::iommu::{Figures, Iommu};

use super::api::{HostMemory, TenantStatus};
use super::replies::Failure;
use super::stop::Stop;
use super::streams::Streams;
use super::switching::Switching;
use super::{Label, Labels, TenantName};
use crate::life::{Life, LifeStatus};

/// What the control plane needs of a running engine.
pub trait EngineHandle: Send + Sync {
    fn name(&self) -> &'static str;
    fn vcpus(&self) -> u16;
    fn memory_bytes(&self) -> u64;
    fn iommu(&self) -> Arc<Iommu>;
    /// The images that the guest cannot write until the host has room.
    fn full_disks(&self) -> Vec<PathBuf> {
        Vec::new()
    }
    /// By the guest, to all its disks. `None` if some are out of sight. It may block for a moment.
    fn bytes_written(&self) -> Option<u64> {
        None
    }
    /// Asks the guest to power off. Returns whether there still is one. It may block.
    fn press_power_button(&self) -> bool;
    /// False if someone else runs the guest. The next four are then of no use.
    fn controls_guest(&self) -> bool {
        true
    }
    /// Whether the guest can boot again after it.
    fn outlasts_a_power_off(&self) -> bool {
        true
    }
    /// Fails if the files that the guest boots from are unfit by now. It may block.
    fn prepare_reboot(&self) -> anyhow::Result<()> {
        Ok(())
    }
    /// Boots the guest again without asking it. It may block.
    fn reset(&self) -> anyhow::Result<()>;
    /// Ends a pause that did not come from its [`Life`]. It may block.
    fn resume(&self) {}
    /// Ends the tenant without waiting for its guest.
    fn stop(&self);
}

/// What an operator has said of a tenant, beside its machine.
pub struct Identity {
    pub name: TenantName,
    pub labels: Vec<Label>,
    pub file: Option<PathBuf>,
    pub stop_timeout: Option<Duration>,
}

pub struct Tenant {
    pub name: TenantName,
    pub engine: Arc<dyn EngineHandle>,
    pub life: Arc<Life>,
    labels: Labels,
    file: Option<PathBuf>,
    pub(super) per_second: Mutex<Figures>,
    pub(super) host_memory: Mutex<Option<HostMemory>>,
    pub(super) hears_faults: AtomicBool,
    pub(super) stop: Stop,
    pub(super) streams: Streams,
    pub(super) switching: Switching,
}

impl Tenant {
    pub fn new(identity: Identity, engine: Arc<dyn EngineHandle>, life: Arc<Life>) -> Self {
        let Identity { name, labels, file, stop_timeout } = identity;
        let labels = labels.into_iter().map(|label| (label.key, label.value)).collect();
        let (stop, (per_second, hears_faults, streams, switching)) =
            (Stop::new(stop_timeout), Default::default());
        Self {
            name,
            engine,
            life,
            labels,
            file,
            per_second,
            host_memory: Mutex::default(),
            hears_faults,
            stop,
            streams,
            switching,
        }
    }

    pub fn status(&self) -> TenantStatus {
        let (life, mut protection) = (self.life.status(), self.engine.iommu().status());
        // A driver that is missing is then no cause, but a result.
        let of_balloon = protection.balloon.iter_mut().flat_map(|it| &mut it.reason);
        for reason in protection.reason.iter_mut().chain(of_balloon) {
            life.crash.iter().for_each(|crash| reason.clone_from(crash));
        }
        let per_second = *self.per_second.lock();
        TenantStatus {
            name: self.name.to_string(),
            labels: self.labels.clone(),
            file: self.file.clone(),
            pid: std::process::id(),
            engine: self.engine.name().into(),
            vcpus: self.engine.vcpus(),
            memory_bytes: self.engine.memory_bytes(),
            host_memory: *self.host_memory.lock(),
            exits_per_second: per_second.exits,
            stopping: self.stop.has_begun(),
            full_disks: self.full_disks(),
            per_second,
            trial: self.switching.trial(),
            serial_pty: self.life.console.pty.get().cloned(),
            dropped_log_lines: crate::logging::dropped_lines(),
            dropped_console_bytes: crate::console::dropped_bytes(),
            life,
            protection,
        }
    }

    pub(super) fn full_disks(&self) -> Vec<String> {
        self.engine.full_disks().iter().map(|path| path.display().to_string()).collect()
    }

    /// The reason for a timeout, with the cause if the guest cannot act at all.
    pub(super) fn why_late(&self, reason: &str) -> String {
        match self.life.status() {
            LifeStatus { crash: Some(crash), .. } => format!("{reason}; {crash}"),
            _ if self.life.is_still() => format!("{reason}; its guest is paused"),
            _ => reason.into(),
        }
    }

    pub(super) fn check_controls_guest(&self) -> Result<(), Failure> {
        self.engine
            .controls_guest()
            .then_some(())
            .ok_or(Failure::refusal("another VMM runs its guest; ask that one"))
    }
}
