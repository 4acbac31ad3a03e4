//! A running tenant: its life, its console, its devices, and what an operator can do with it.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::Figures;
use tokio::sync::watch;

use crate::config::{Pinning, TenantSpec};
use crate::host::lease::Taking;
use crate::process::installed::Installed;
use crate::process::{TenantName, heirlooms, signals};

pub mod console;
pub mod devices;
mod failure;
mod guest_control;
pub mod last_words;
pub mod life;
mod locality;
pub mod moving;
mod patience;
pub mod plugging;
pub mod power;
pub mod resizing;
pub mod snapshot;
pub mod status;
mod stop;
pub mod switching;
mod upkeep;
mod usage;

pub use failure::Failure;
pub use guest_control::{GuestControl, NO_HOT_PLUG};
use last_words::LastWords;
use life::{Life, LifeStatus};
use status::{End, HostMemory, NumaStatus, TenantStatus};
use stop::Stop;
use switching::Switching;

/// How long a switch or a resize waits for the guest.
pub const DEFAULT_TIMEOUT_MS: u64 = 30_000;
pub const MAX_TIMEOUT_MS: u64 = 3_600_000;

pub struct Tenant {
    pub name: TenantName,
    pub engine: Arc<dyn GuestControl>,
    pub life: Arc<Life>,
    launched: TenantSpec,
    /// Where its relative paths start.
    working_folder: PathBuf,
    /// How each device was taken from the host, which a restored tenant has to do again.
    takings: Mutex<BTreeMap<PathBuf, Taking>>,
    snapshot_turn: Mutex<()>,
    /// Whether its guest may be running elsewhere too, and stays paused until the operator has decided.
    is_in_doubt: AtomicBool,
    /// False while the control socket belongs to a predecessor, and once it belongs to a successor.
    pub takes_clients: watch::Sender<bool>,
    per_second: Mutex<Figures>,
    host_memory: Mutex<Option<HostMemory>>,
    pinning: Pinning,
    numa: Mutex<Option<NumaStatus>>,
    /// The devices that the events have told of.
    devices: Mutex<Vec<String>>,
    program: Installed,
    /// `None` if the tenant leaves none, and once they are complete.
    last_words: Mutex<Option<LastWords>>,
    hears_faults: AtomicBool,
    stop: Stop,
    switching: Switching,
}

impl Tenant {
    pub fn new(
        spec: &TenantSpec,
        engine: Arc<dyn GuestControl>,
        life: Arc<Life>,
        pinning: Pinning,
        last_words: Option<LastWords>,
    ) -> Arc<Self> {
        Arc::new(Self {
            pinning,
            numa: Mutex::default(),
            devices: engine.iommu().device_names().into(),
            program: Installed::at(std::env::current_exe().unwrap_or_default()),
            last_words: last_words.into(),
            name: spec.tenant_name(),
            engine,
            life,
            launched: spec.clone(),
            takings: Mutex::new(
                spec.devices.iter().map(|it| (it.path.clone(), it.taking.clone())).collect(),
            ),
            snapshot_turn: Mutex::default(),
            is_in_doubt: false.into(),
            takes_clients: watch::Sender::new(heirlooms::are_ours()),
            working_folder: std::env::current_dir().unwrap_or_default(),
            per_second: Mutex::default(),
            host_memory: Mutex::default(),
            hears_faults: false.into(),
            stop: Stop::new(spec.stop_timeout),
            switching: Switching::default(),
        })
    }

    /// Starts what the tenant does by itself. Call it within the runtime that will run those tasks.
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        stop::stop_on_signals(self)?;
        // A guest that has yet to boot has nothing to lose, and would not hear its button.
        if signals::has_come() {
            self.engine.stop();
        }
        signals::release();
        upkeep::start(self)?;
        usage::start(self.clone())
    }

    pub fn status(&self) -> TenantStatus {
        let (life, mut protection) = (self.life.status(), self.engine.iommu().status());
        // After a crash, the missing driver is a result of the crash and not the cause.
        let of_balloon = protection.balloon.iter_mut().flat_map(|it| &mut it.reason);
        for reason in protection.reason.iter_mut().chain(of_balloon) {
            life.crash.iter().for_each(|crash| reason.clone_from(crash));
        }
        let per_second = *self.per_second.lock();
        TenantStatus {
            version: Some(env!("CARGO_PKG_VERSION").into()),
            vmm_version: self.engine.vmm_version(),
            needs_restart: self.replaced_programs(),
            ended: None,
            numa: self.numa.lock().clone().map(|it| it.beside(&protection.devices)),
            name: self.name.to_string(),
            labels: self.launched.labels.clone(),
            file: self.launched.file.clone(),
            pid: std::process::id(),
            engine: self.launched.engine_name().name().into(),
            vcpus: self.engine.vcpus(),
            memory_bytes: self.engine.memory_bytes(),
            host_memory: *self.host_memory.lock(),
            exits_per_second: per_second.exits,
            stopping: self.stop.has_begun(),
            full_disks: self.full_disks(),
            per_second,
            trial: self.switching.trial(),
            serial_pty: self.life.console.pty.get().cloned(),
            dropped_log_lines: crate::process::logging::dropped_lines(),
            dropped_console_bytes: crate::tenant::console::dropped_bytes(),
            life,
            protection,
        }
    }

    fn replaced_programs(&self) -> Vec<String> {
        let replaced = [
            ("ringfence", self.program.is_replaced()),
            ("cloud-hypervisor", self.engine.is_vmm_replaced()),
        ];
        replaced.iter().filter(|it| it.1).map(|it| it.0.into()).collect()
    }

    /// From now on, this process is the tenant.
    fn take_over(&self) {
        heirlooms::set_ours(true);
        self.takes_clients.send_replace(true);
    }

    /// From now on, its successor is.
    fn pass_on(&self) {
        heirlooms::set_ours(false);
        self.takes_clients.send_replace(false);
    }

    /// Brings the last words up to date. The status is left as it is without an `end`.
    fn save(&self, last_words: &mut LastWords, end: Option<End>) {
        let saved = last_words.save_console(&self.life.console.output);
        if let Err(error) =
            saved.and(end.map_or(Ok(()), |end| last_words.save_status(self.status(), end)))
        {
            guest_warn!("`status` and `logs` will not answer after the tenant's end: {error}");
        }
    }

    fn full_disks(&self) -> Vec<String> {
        self.engine.full_disks().iter().map(|path| path.display().to_string()).collect()
    }

    /// The reason for a timeout, with the cause if the guest cannot act at all.
    fn why_late(&self, reason: &str) -> String {
        match self.life.status() {
            LifeStatus { crash: Some(crash), .. } => format!("{reason}; {crash}"),
            _ if self.life.is_still() => format!("{reason}; its guest is paused"),
            _ => reason.into(),
        }
    }

    pub fn check_controls_guest(&self) -> Result<(), Failure> {
        self.engine
            .controls_guest()
            .then_some(())
            .ok_or(Failure::refusal("another VMM runs its guest; ask that one"))
    }
}
