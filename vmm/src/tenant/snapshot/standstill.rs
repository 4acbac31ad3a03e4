//! Bringing a guest to a standstill, in which it can be saved or moved, and letting it go on.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use parking_lot::MutexGuard;
use ringfence_backend::iommu::Iommu;
use ringfence_backend::iommu::Outcome;
use ringfence_backend::iommu::events::Event;
use ringfence_backend::iommu::status::Dma;
use ringfence_backend::written::PageSet;
use ringfence_policies::Policy;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Manifest;
use super::manifest::Machine;
use crate::config::{Author, TenantSpec, tenant_file};
use crate::host::disk::{Depth, GoOn, Stamp};
use crate::process::outcome::Ending;
use crate::tenant::life::GuestState;
use crate::tenant::power::{check_state, comes_true};
use crate::tenant::{DEFAULT_TIMEOUT_MS, Tenant};

/// A driver may wait for its link or its firmware.
const DRIVER_PATIENCE: Duration = Duration::from_secs(60);
const PAUSE_PATIENCE: Duration = Duration::from_secs(20);

/// A machine that stands still, as its engine describes it.
pub struct Frozen {
    pub layout: Value,
    pub state: Value,
}

/// An engine's part in a standstill. The methods are in the order of their use, and each may block.
pub trait Freezer {
    /// The guest's disks, for reading.
    fn disks(&self) -> anyhow::Result<Vec<File>>;
    /// The VM as a client of the API socket knows it, if there is such a client.
    fn clients_vm(&self) -> Option<Value> {
        None
    }
    /// What another engine needs before it can take the RAM. The guest runs on.
    fn layout(&mut self) -> anyhow::Result<Value>;
    /// Whether logging makes the host back all of the guest's RAM.
    fn logging_fills_ram(&self) -> bool {
        false
    }
    /// Starts to log what the vCPUs write.
    fn log_writes(&mut self) -> anyhow::Result<()>;
    /// Adds the pages that they have written since the last call.
    fn collect(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<()>;
    /// Stops the vCPUs and the disks, and adds the last pages. The tenant's life holds the guest by now.
    fn freeze(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<Frozen>;
    /// A moment at which the vCPUs still ran, if `freeze` has not stopped them at once.
    fn ran_until(&self) -> Option<Instant> {
        None
    }
    /// Gives up the disks' locks, and for a process on this host whatever else only one can have.
    fn let_go(&mut self, is_local: bool) -> anyhow::Result<()>;
    /// Starts the VMM that is installed now, and has it check the machine. Call it before `freeze`.
    fn start_new_vmm(&mut self) -> anyhow::Result<()> {
        bail!("this engine has no other VMM")
    }
    /// In place of `let_go`, gives the machine to that VMM.
    fn pass_to_new_vmm(&mut self) -> anyhow::Result<()> {
        bail!("this engine has no other VMM")
    }
    /// Undoes all of the above, but does not let the vCPUs run.
    fn thaw(&mut self) -> anyhow::Result<()>;
    /// In place of that, the guest goes on elsewhere. Returns whether the engine now ends by itself.
    fn abandon(&mut self) -> bool {
        false
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Report {
    /// How long the vCPUs stood still, and how long the devices' drivers were stopped or lacked their links.
    pub pause_ms: u64,
    pub outage_ms: u64,
    /// The parts of the outage in which the guest's drivers stopped, and started again.
    pub park_ms: u64,
    pub wake_ms: u64,
    pub copied_bytes: u64,
    /// Whether the pause included reading all RAM, because the guest could not leave direct-map.
    pub rereads_ram: bool,
    /// The programs that an upgrade has replaced.
    pub upgraded: Vec<String>,
    /// Why the guest, which goes on, lacks a device or its policy.
    pub failure: Option<String>,
}

/// While this lasts, nobody else switches, pauses, reboots or changes the guest.
pub struct Standstill<'a> {
    pub tenant: &'a Tenant,
    pub engine: Box<dyn Freezer>,
    /// Whether the guest has anything to park.
    parks: bool,
    boots: u64,
    /// When it was asked to park, when it had, and when its vCPUs were told to stop.
    asked_at: Option<Instant>,
    parked_at: Option<Instant>,
    paused_at: Option<Instant>,
    _turns: [MutexGuard<'a, ()>; 2],
}

/// Returns why the guest's devices are not back.
pub(super) fn note_wake(tenant: &Tenant) -> Option<String> {
    let failure = tenant.engine.iommu().await_wake(DRIVER_PATIENCE).err().map(|it| it.to_string());
    failure.iter().for_each(|failure| log::warn!("{failure}"));
    tenant.life.events.push(Event::Woken { reason: failure.clone() });
    failure
}

/// A switch that no operator has looked at, so a quarantine stays. Call it within the turn to switch.
pub fn switch(iommu: &Iommu, policy: Policy) -> anyhow::Result<()> {
    match iommu.go_back(policy.clone(), Duration::from_millis(DEFAULT_TIMEOUT_MS)) {
        Outcome::Done { .. } => Ok(()),
        Outcome::Refused { reason } | Outcome::TimedOut { reason } => {
            bail!("it cannot switch to {policy}: {reason}")
        }
    }
}

impl<'a> Standstill<'a> {
    /// Refuses a guest that could not be stopped. It changes nothing.
    pub fn begin(tenant: &'a Tenant) -> anyhow::Result<Self> {
        let mut standstill = Self::without_parking(tenant)?;
        let iommu = tenant.engine.iommu();
        standstill.parks = iommu.check_can_park()?;
        // The new tenant would know nothing of the fault, and let the device go on.
        let devices = iommu.status().devices;
        if let Some(device) = devices.iter().find(|it| it.dma == Dma::Quarantined) {
            bail!("{} is quarantined; `ringfence policy set` lifts that", device.host_address);
        }
        Ok(standstill)
    }

    /// For work under which the devices go on.
    pub fn without_parking(tenant: &'a Tenant) -> anyhow::Result<Self> {
        let turn = tenant
            .switching
            .turn
            .try_lock()
            .context("a switch of policy, a snapshot or a move is under way")?;
        let status = tenant.life.status();
        check_state(tenant, status.guest_state == GuestState::Running)?;
        ensure!(
            tenant.switching.trial().is_none(),
            "its policy is on trial; wait for that, or set a policy"
        );
        ensure!(tenant.engine.full_disks().is_empty(), "its guest waits for room on a disk");
        let (engine, (asked_at, parked_at, paused_at)) =
            (tenant.engine.clone().freezer()?, Default::default());
        let _turns = [turn, tenant.snapshot_turn.lock()];
        Ok(Self {
            tenant,
            engine,
            parks: false,
            boots: status.boots,
            asked_at,
            parked_at,
            paused_at,
            _turns,
        })
    }

    /// Returns a check that fails once the guest is no longer the one that this began with.
    pub fn check(&self) -> impl Fn() -> anyhow::Result<()> + use<'a> {
        let (tenant, boots) = (self.tenant, self.boots);
        move || {
            ensure!(!tenant.stop.has_begun() && !tenant.life.has_ended(), "the tenant is stopping");
            let status = tenant.life.status();
            ensure!(
                status.boots == boots && status.crash.is_none(),
                "its guest has rebooted or crashed"
            );
            Ok(())
        }
    }

    /// The tenant as it would have to be launched now.
    pub fn present_spec(&self, clients_vm: Option<&Value>) -> anyhow::Result<TenantSpec> {
        let Tenant { launched, engine, takings, .. } = self.tenant;
        let mut spec = clients_vm
            .map_or_else(|| Ok(launched.clone()), |vm| launched.with_vm(vm, Author::ApiClient))?;
        (spec.engine, spec.policy) = (Some(spec.engine_name()), Some(engine.iommu().policy()));
        if let Some(balloon) = engine.iommu().status().balloon {
            let written = spec.balloon.take().map(|it| it.written).unwrap_or_default();
            spec.balloon =
                Some(written.with("size", &balloon.wanted_bytes.to_string()).try_into()?);
        }
        spec.devices = engine.devices().unwrap_or(spec.devices);
        for device in &mut spec.devices {
            device.taking = takings.lock().get(&device.path).cloned().unwrap_or_default();
        }
        Ok(spec)
    }

    /// `policy` is the one that the guest has when it stands still.
    pub fn manifest(
        &self,
        layout: Value,
        disks: Vec<Stamp>,
        policy: &Policy,
    ) -> anyhow::Result<Manifest> {
        let (Tenant { engine, working_folder, .. }, clients_vm) =
            (self.tenant, self.engine.clients_vm());
        let spec = self.present_spec(clients_vm.as_ref())?;
        let tenant_file = clients_vm.is_none().then(|| tenant_file::render(&spec, working_folder));
        Ok(Manifest {
            tenant_file: tenant_file.transpose()?.unwrap_or_default(),
            clients_vm,
            labels: spec.labels.clone(),
            machine: Machine::of(&spec, policy.name(), engine.vcpus(), engine.memory_bytes()),
            had_own_user: spec.own_user,
            is_parked: self.parks,
            devices: engine.iommu().likenesses(),
            disks,
            layout,
            moving: None,
        })
    }

    /// Once the guest stands still, all that it has written is on the disks before they are stamped.
    pub fn stamp_disks(&self, depth: Depth, go_on: GoOn) -> anyhow::Result<Vec<Stamp>> {
        let stamp = |disk: File| {
            // A file system that is read-only may have no way to sync.
            match self.paused_at.map(|_| disk.sync_data()) {
                Some(Err(error)) if error.kind() != std::io::ErrorKind::InvalidInput => {
                    Err(error.into())
                }
                _ => Stamp::of(&disk, depth, go_on),
            }
        };
        self.engine
            .disks()?
            .into_iter()
            .map(stamp)
            .collect::<anyhow::Result<_>>()
            .context("cannot read a disk")
    }

    pub fn park(&mut self, go_on: GoOn) -> anyhow::Result<()> {
        let asked_at = Instant::now();
        if self.parks {
            self.tenant.engine.iommu().park(DRIVER_PATIENCE, || go_on().is_ok())?;
            (self.asked_at, self.parked_at) = (Some(asked_at), Some(Instant::now()));
        }
        Ok(())
    }

    pub fn pause(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<Frozen> {
        self.tenant.life.set_saving(true);
        self.paused_at = Some(Instant::now());
        let frozen = self.engine.freeze(pages, go_on);
        self.paused_at = self.paused_at.max(self.engine.ran_until());
        frozen
    }

    /// The same for a guest that has parked. Its devices stop, whatever it has said of them.
    pub fn freeze(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<Frozen> {
        let frozen = self.pause(pages, go_on)?;
        self.tenant.engine.iommu().seal()?;
        go_on().map(|()| frozen)
    }

    /// The times of a guest whose vCPUs ran again at this moment, and which has its devices by now.
    pub fn report(&self, resumed_at: Instant) -> Report {
        let between = |start: Option<Instant>, end: Instant| {
            start.map_or(0, |it| (end - it).as_millis() as u64)
        };
        let now = Instant::now();
        Report {
            pause_ms: between(self.paused_at, resumed_at),
            outage_ms: between(self.asked_at, now),
            park_ms: self.parked_at.map_or(0, |end| between(self.asked_at, end)),
            wake_ms: between(self.parked_at.and(Some(resumed_at)), now),
            ..Report::default()
        }
    }

    /// Undoes the standstill, but leaves the vCPUs as they are. A guest that cannot go on ends its tenant.
    pub fn thaw(&mut self) -> anyhow::Result<()> {
        let thawed = self.engine.thaw().context("its guest cannot go on here");
        thawed.inspect_err(|error| self.tenant.end_with(Ending::Failed, &format!("{error:#}")))?;
        self.tenant.engine.iommu().unpark();
        self.tenant.life.set_saving(false);
        Ok(())
    }

    /// Returns when the guest runs here again, with its devices.
    pub fn go_on(&mut self) -> anyhow::Result<Report> {
        self.thaw()?;
        if self.paused_at.is_some() {
            self.tenant.engine.resume();
            comes_true(PAUSE_PATIENCE, || !self.tenant.life.is_still());
        }
        let resumed_at = Instant::now();
        let failure = self.parked_at.and_then(|_| note_wake(self.tenant));
        Ok(Report { failure, ..self.report(resumed_at) })
    }

    /// Ends the tenant, whose guest goes on elsewhere.
    pub fn end(&mut self, ending: Ending, reason: &str) {
        self.tenant.note_end(ending, reason);
        if self.engine.abandon() {
            std::thread::sleep(PAUSE_PATIENCE);
        }
        self.tenant.engine.stop();
    }
}
