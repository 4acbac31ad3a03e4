//! The steps by which a guest leaves its tenant. Until the source says `Go`, any failure lets the guest go
//! on here. After that, it never runs here again unless the operator says so.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use ringfence_backend::backing;
use ringfence_backend::ram::{self, GuestRam};
use ringfence_backend::vfio::Conveyed;
use ringfence_backend::written::PageSet;
use ringfence_policies::Policy;
use ringfence_policies::options::format_duration;
use serde::{Deserialize, Serialize};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::audience::Audience;
use super::copying::{self, Copier};
use super::destination::Destination;
use crate::host::disk::{Depth, GoOn};
use crate::process::heirlooms;
use crate::process::outcome::Ending;
use crate::tenant::Tenant;
use crate::tenant::snapshot::stream::{Kind, Refused};
use crate::tenant::snapshot::{Handover, Link, Manifest, Moving, Report, Standstill, Step, switch};

/// For a process that has had the devices to end, and so to stop touching them.
const ENDING_PATIENCE: Duration = Duration::from_secs(30);
/// The policies that a guest under direct-map can move through, the best first.
const INTERIM_POLICIES: [&str; 4] = ["bounce", "persistent", "shared", "single-use"];
const IN_DOUBT: &str = "the connection broke just as the guest changed hands, so it stays paused here. If the destination runs it, end this copy with `ringfence stop`. If the destination's tenant has ended, `ringfence resume` lets it go on here";

#[derive(Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Wish {
    /// The guest stays if the last round of copying would take longer.
    pub max_outage_ms: u64,
    /// For an upgrade. A command that only checks a migration never passes the connection.
    pub dry_run: bool,
}

impl Default for Wish {
    fn default() -> Self {
        Self { max_outage_ms: 5000, dry_run: false }
    }
}

/// What has become of a guest that no longer runs here.
pub enum Fate {
    Left(Report),
    /// The destination had it, and has failed.
    Lost(String),
}

pub struct Departure<'a> {
    pub standstill: Standstill<'a>,
    /// Whether the destination gets the devices themselves.
    is_local: bool,
    /// False if it gets the files that have the RAM.
    copies: bool,
    through: Option<Policy>,
    /// Whether its devices can write all RAM during the copy, so that each round has to read all of it.
    rereads_ram: bool,
    own_policy: Policy,
    /// The RAM, while the devices are lent and the IOMMU has none.
    vacated: Option<Arc<GuestRam>>,
    copied_bytes: u64,
}

fn interim_policy(tenant: &Tenant) -> Option<Policy> {
    let iommu = tenant.engine.iommu();
    INTERIM_POLICIES.into_iter().find_map(|name| {
        let mut policy: Policy = name.parse().ok()?;
        policy.settings.on_fault = iommu.policy().settings.on_fault;
        iommu.forecast(&policy).is_ok().then_some(policy)
    })
}

impl<'a> Departure<'a> {
    /// Refuses a guest that could not leave. It changes nothing.
    pub fn begin(tenant: &'a Tenant, is_local: bool) -> anyhow::Result<Self> {
        ensure!(
            tenant.launched.timeout.is_none() && !tenant.launched.require_exit_code,
            "it runs a job, whose caller waits for this process and its exit code"
        );
        let (standstill, iommu) = (Standstill::begin(tenant)?, tenant.engine.iommu());
        let (ram, own_policy) = (iommu.ram(), iommu.policy());
        let copies = !is_local || ram.iter().any(|region| region.file_offset().is_none());
        let absent = || backing::absent_bytes(&ram, 0..u64::MAX);
        if copies && is_local {
            iommu
                .check_spare(ram::size(&ram) - absent()?, "to copy its private RAM")
                .map_err(|why| anyhow!(why))?;
        } else if copies && standstill.engine.logging_fills_ram() {
            iommu
                .check_spare(absent()?, "for cloud-hypervisor to read all RAM")
                .map_err(|why| anyhow!(why))?;
        }
        let writes_all = copies && own_policy.maps_all_ram() && !iommu.device_names().is_empty();
        let through = writes_all.then(|| interim_policy(tenant)).flatten();
        Ok(Self {
            standstill,
            is_local,
            copies,
            rereads_ram: writes_all && through.is_none(),
            through,
            own_policy,
            vacated: None,
            copied_bytes: 0,
        })
    }

    /// The descriptors have to go with it.
    pub fn manifest(&mut self) -> anyhow::Result<(Manifest, Vec<OwnedFd>)> {
        let (layout, standstill) = (self.standstill.engine.layout()?, &self.standstill);
        let disks = standstill.stamp_disks(Depth::Head, &|| Ok(()))?;
        let mut manifest = standstill.manifest(
            layout,
            disks,
            self.through.as_ref().unwrap_or(&self.own_policy),
        )?;
        let (handover, files) = self.is_local.then(|| self.handover()).transpose()?.unzip();
        let (from, through) =
            (standstill.tenant.name.to_string(), self.through.as_ref().map(Policy::to_string));
        let rereads_ram = self.rereads_ram;
        manifest.moving =
            Some(Moving { from, through, rereads_ram, handover, ..Moving::default() });
        Ok((manifest, files.unwrap_or_default()))
    }

    fn handover(&self) -> anyhow::Result<(Handover, Vec<OwnedFd>)> {
        let (engine, mut handover, mut files) =
            (&self.standstill.tenant.engine, Handover::default(), Vec::new());
        for device in engine.assigned() {
            let Conveyed(deed, its_files) = device.convey()?;
            handover.deeds.push(deed);
            files.extend(its_files);
        }
        for region in engine.iommu().ram().iter().filter(|_| !self.copies) {
            handover.ram.push(region.start_addr().0);
            files.push(
                region.file_offset().context("its RAM has no file")?.file().try_clone()?.into(),
            );
        }
        for (name, file) in heirlooms::all()? {
            handover.heirlooms.push(name);
            files.push(file);
        }
        handover.device_paths =
            self.standstill.present_spec(None)?.devices.into_iter().map(|it| it.path).collect();
        Ok((handover, files))
    }

    /// Returns when little is left.
    fn copy_ahead(
        &mut self,
        to: &mut Destination,
        wish: &Wish,
        go_on: GoOn,
        show: &dyn Fn(Step),
    ) -> anyhow::Result<Copier> {
        let Standstill { tenant, engine, .. } = &mut self.standstill;
        // Only the attempt shows that some drivers keep their buffers.
        if let Some(Err(error)) =
            self.through.clone().map(|policy| switch(&tenant.engine.iommu(), policy))
        {
            ensure!(tenant.engine.iommu().policy() == self.own_policy, error);
            log::info!("{error:#}");
            self.rereads_ram = true;
            to.tell(Step::Unswitched)?;
        }
        engine.log_writes()?;
        let (mut copier, mut rounds) = (Copier::start(tenant.engine.iommu())?, Vec::new());
        while !copying::are_enough(&rounds) {
            engine.collect(&mut copier.written, go_on)?;
            let start = Instant::now();
            copier.send(&mut to.frames_out, rounds.len() as u32 + 1, go_on, show)?;
            to.tell(Step::Echo).and_then(|()| to.hear(Step::Echo)).and_then(|()| go_on())?;
            rounds.push(start.elapsed());
        }
        log::info!("the rounds of copying took {rounds:?}");
        let last = rounds.last().map_or(0, Duration::as_millis) as u64;
        let cause = match self.rereads_ram {
            true => "its devices can write all RAM, so",
            false => "its guest writes memory so fast that",
        };
        ensure!(
            last <= wish.max_outage_ms,
            "{cause} the last round of copying would take {}; give a longer --max-outage to accept that",
            format_duration(Duration::from_millis(last))
        );
        Ok(copier)
    }

    /// Returns when the destination has the whole guest.
    fn hand_over(
        &mut self,
        to: &mut Destination,
        wish: &Wish,
        go_on: GoOn,
        show: &dyn Fn(Step),
    ) -> anyhow::Result<()> {
        let mut copier = self.copies.then(|| self.copy_ahead(to, wish, go_on, show)).transpose()?;
        let (standstill, mut none) = (&mut self.standstill, PageSet::default());
        standstill.park(go_on)?;
        to.tell(Step::Parked)?;
        // What the devices have written goes while the vCPUs still run.
        if let Some(copier) = copier.as_mut().filter(|_| !self.rereads_ram) {
            copier.send(&mut to.frames_out, 0, go_on, &drop)?;
        }
        to.frames_out.flush()?;
        let state = standstill
            .freeze(copier.as_mut().map_or(&mut none, |it| &mut it.written), go_on)?
            .state;
        copier.iter_mut().try_for_each(|it| it.send(&mut to.frames_out, 0, go_on, &drop))?;
        self.copied_bytes = copier.as_ref().map_or(0, |it| it.bytes);

        let (stamps, engine) =
            (standstill.stamp_disks(Depth::Head, go_on)?, &standstill.tenant.engine);
        if self.is_local {
            self.vacated = Some(engine.iommu().ram());
            engine.iommu().vacate()?;
            engine.assigned().iter().for_each(|device| device.lend());
        }
        standstill.engine.let_go(self.is_local)?;
        to.frames_out.json(Kind::Step, &Step::Released(stamps))?;
        to.frames_out
            .json(Kind::State, &state)
            .and_then(|()| to.frames_out.tell(Kind::End, &()))?;
        to.hear(Step::Loaded).and_then(|()| go_on())
    }

    /// Returns the error to report, once the guest runs here again.
    fn stay(&mut self, to: &mut Destination, error: anyhow::Error) -> anyhow::Error {
        let tenant = self.standstill.tenant;
        to.call_off("the source has called the move off");
        let mut go_on = || {
            if let Some(ram) = self.vacated.take() {
                to.link.await_close(ENDING_PATIENCE);
                let claimed = tenant.engine.assigned().iter().try_for_each(|device| device.claim());
                let taken = claimed
                    .map_err(anyhow::Error::from)
                    .and_then(|()| Ok(tenant.engine.iommu().take_back(&ram)?));
                taken
                    .unwrap_or_else(|error| log::error!("cannot take the devices back: {error:#}"));
            }
            self.standstill
                .go_on()?
                .failure
                .map_or(Ok(()), |failure| Err(anyhow!("its guest goes on here, but {failure}")))?;
            let has_switched = tenant.engine.iommu().policy() != self.own_policy;
            has_switched
                .then(|| switch(&tenant.engine.iommu(), self.own_policy.clone()))
                .transpose()
                .context("its guest goes on here")
        };
        match go_on() {
            Ok(_) => Ending::Refused.because(format!("{error:#}; its guest goes on here")),
            Err(worse) => anyhow!("{error:#}; {worse:#}"),
        }
    }

    /// Keeps the guest paused until the operator has decided. Returns whether it is to go on here.
    fn await_operator(&self) -> bool {
        let tenant = self.standstill.tenant;
        log::warn!("{IN_DOUBT}");
        while tenant.is_in_doubt.load(Ordering::SeqCst) && !tenant.stop.has_begun() {
            std::thread::sleep(Duration::from_millis(20));
        }
        !tenant.stop.has_begun()
    }

    /// Waits for what the destination says of the guest that it has.
    fn follow(&self, to: &mut Destination, show: &dyn Fn(Step)) -> anyhow::Result<Report> {
        to.hear(Step::Running)?;
        let resumed_at = Instant::now();
        show(Step::Running);
        let mut next = || match to.frames_in.json(Kind::Step)? {
            Step::Woken(failure) | Step::Settled(failure) => Ok(failure),
            step => bail!("it has said {step:?}"),
        };
        let (of_wake, report) = (next()?, self.standstill.report(resumed_at));
        let Self { copied_bytes, rereads_ram, .. } = *self;
        Ok(Report { failure: of_wake.or(next()?), copied_bytes, rereads_ram, ..report })
    }

    /// Moves the guest to a destination that is ready. An error means that the guest is still here.
    /// `at_handover` is called when the guest has changed hands.
    pub fn go(
        &mut self,
        link: Link,
        wish: &Wish,
        audience: &Audience,
        at_handover: impl FnOnce(),
    ) -> anyhow::Result<Fate> {
        let (tenant, check) = (self.standstill.tenant, self.standstill.check());
        let (mut to, is_wanted, show) =
            (Destination::new(link), audience.is_wanted(), &|step| audience.show(step));
        let go_on = || {
            ensure!(is_wanted(), "the move was called off");
            ensure!(tenant.engine.full_disks().is_empty(), "its guest waits for room on a disk");
            check()
        };
        to.link.wait_only_while(audience.is_wanted());
        if let Err(error) = self.hand_over(&mut to, wish, &go_on, show) {
            let error = to.explain(error);
            return Err(self.stay(&mut to, error));
        }
        to.link.wait_only_while(audience.is_not_stopping());
        // A write that fails has sent nothing that the destination could take for this step.
        let told = to.tell(Step::Go);
        let is_told = told.is_ok();
        if let Err(error) = told.and_then(|()| to.hear(Step::Going)) {
            // A process on this host says `Going` before it runs the guest, and nothing can lose that word.
            let has_not_run =
                !is_told || error.is::<Refused>() || self.is_local && !to.link.is_open();
            let error = to.explain(error);
            if !has_not_run {
                to.link.stop_sending();
                tenant.is_in_doubt.store(true, Ordering::SeqCst);
                audience.fail(&anyhow!(IN_DOUBT));
            }
            if has_not_run || self.await_operator() {
                return Err(self.stay(&mut to, error));
            }
            return Ok(Fate::Lost("it was stopped while its guest may have run elsewhere".into()));
        }
        at_handover();
        Ok(match self.follow(&mut to, show) {
            Ok(report) => Fate::Left(report),
            Err(_) => Fate::Lost("the destination has taken its guest, and has not said how that fares; `ringfence status` there shows it".into()),
        })
    }

    /// Tells the audience, and ends the tenant.
    pub fn conclude(mut self, fate: Fate, audience: &Audience, reason: &str) {
        match &fate {
            Fate::Left(report) => audience.succeed(report),
            Fate::Lost(reason) => audience.fail(&anyhow!("{reason}")),
        }
        self.standstill
            .end(Ending::Done, if let Fate::Lost(reason) = &fate { reason } else { reason });
    }
}
