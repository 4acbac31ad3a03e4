//! A guest that a new tenant is to go on with, from a snapshot or from a tenant that still runs it.
//!
//! An engine checks it, loads its pages and its state, commits, lets the vCPUs run, and says so.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use ringfence_backend::iommu::{Iommu, Likeness};
use ringfence_backend::vfio::{Conveyed, Deed};
use ringfence_policies::Policy;
use serde::de::DeserializeOwned;

use super::manifest::Machine;
use super::standstill::{note_wake, switch};
use super::stream::{Kind, Piece, Reader, decode, misplaced};
use super::{FramesIn, FramesOut, GUEST_FILE, Link, Manifest, Step};
use crate::config::{Checked, TenantSpec, flag};
use crate::host::disk::{Depth, Stamp, forget_cache};
use crate::host::lease::AddressToCome;
use crate::process::outcome::ReportedElsewhere;
use crate::tenant::Tenant;

const GLANCE: Duration = Duration::from_millis(2);

/// The way back to the tenant that sends its guest.
#[derive(Clone)]
pub struct Caller {
    pub link: Link,
    /// The flag says that the guest is ours, after which a refusal would make the caller run it too.
    out: Arc<Mutex<(FramesOut, bool)>>,
}

impl Caller {
    pub fn new(socket: UnixStream) -> anyhow::Result<Self> {
        let link = Link::new(socket)?;
        Ok(Self { out: Arc::new(Mutex::new((link.frames_out(), false))), link })
    }

    fn tell(&self, step: Step) -> anyhow::Result<()> {
        Ok(self.out.lock().0.tell(Kind::Step, &step)?)
    }

    /// Tells the caller why its guest has to stay there.
    pub fn refuse(&self, error: &anyhow::Error) {
        // The copy of the process that would have become cloud-hypervisor says nothing.
        if let (out, false) = &mut *self.out.lock()
            && !error.is::<ReportedElsewhere>()
        {
            // A caller that has gone knows that already.
            let _ = out.tell(Kind::Refusal, &format!("{error:#}"));
        }
    }
}

pub struct Saved {
    /// What every refusal starts with.
    unfit: String,
    pub manifest: Manifest,
    reader: FramesIn,
    caller: Option<Caller>,
    disks: Vec<(PathBuf, File)>,
    /// The devices, if a process on this host still has them open.
    pub conveyed: Option<Vec<Conveyed>>,
    /// The files that have the guest's RAM already, each with the guest's address of its region.
    pub ram: Vec<(u64, File)>,
    pub addresses_to_come: Vec<AddressToCome>,
    /// The policy to go back to, for a guest that moves under another.
    own_policy: Option<Policy>,
}

impl Saved {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let unfit = format!("cannot restore {}", folder.display());
        let open = || {
            let path = folder.join(GUEST_FILE);
            // Opening a pipe would wait for its writer.
            ensure!(
                path.metadata().with_context(|| path.display().to_string())?.is_file(),
                "it is no snapshot of ringfence"
            );
            Self::read(&unfit, Reader::new(Box::new(BufReader::new(File::open(path)?))), None)
        };
        open().context(unfit.clone())
    }

    /// `first` is what has been read from the caller already.
    pub fn receive(caller: &Caller, first: Vec<u8>) -> anyhow::Result<Self> {
        let unfit = "cannot take the guest";
        Self::read(unfit, caller.link.frames_in(first), Some(caller.clone())).context(unfit)
    }

    pub(super) fn read(
        unfit: &str,
        mut reader: FramesIn,
        caller: Option<Caller>,
    ) -> anyhow::Result<Self> {
        let manifest: Manifest = reader.json(Kind::Manifest)?;
        ensure!(
            manifest.moving.is_some() == caller.is_some(),
            "a snapshot and a migration cannot stand for each other"
        );
        let (disks, conveyed, ram, addresses_to_come, own_policy) = Default::default();
        Ok(Self {
            unfit: unfit.into(),
            manifest,
            reader,
            caller,
            disks,
            conveyed,
            ram,
            addresses_to_come,
            own_policy,
        })
    }

    pub fn caller(&self) -> Option<&Caller> {
        self.caller.as_ref()
    }

    /// Takes the descriptors that a process on this host has sent along. Returns its heirlooms.
    pub fn take_handover(&mut self) -> anyhow::Result<Vec<(String, OwnedFd)>> {
        let handover = self.manifest.moving.as_ref().and_then(|it| it.handover.as_ref());
        let Some((handover, caller)) = handover.zip(self.caller.as_ref()) else {
            return Ok(Vec::new());
        };
        let mut files = caller.link.take_files().into_iter();
        let of_devices: usize = handover.deeds.iter().map(|it| it.file_count()).sum();
        ensure!(
            files.len() == of_devices + handover.ram.len() + handover.heirlooms.len(),
            "{}: its descriptors have not come, so it has to be on this host",
            self.unfit
        );
        let convey =
            |deed: &Deed| Conveyed(deed.clone(), files.by_ref().take(deed.file_count()).collect());
        self.conveyed = Some(handover.deeds.iter().map(convey).collect());
        self.ram = handover.ram.iter().copied().zip(files.by_ref().map(File::from)).collect();
        Ok(handover.heirlooms.iter().cloned().zip(files).collect())
    }

    /// Changes a spec to what the tenant has to be until its guest has arrived.
    pub fn prepare(&mut self, spec: &mut TenantSpec) -> anyhow::Result<()> {
        let Some(moving) = &self.manifest.moving else { return Ok(()) };
        spec.disks.iter_mut().for_each(|disk| disk.is_awaited = true);
        if let Some(through) = &moving.through {
            let own = spec.clone().check()?.terms.policy;
            ensure!(
                own.maps_all_ram(),
                "{}: its guest has the policy direct-map, and would get {}",
                self.unfit,
                own.name()
            );
            (self.own_policy, spec.policy) = (Some(own), Some(through.parse()?));
        }
        Ok(())
    }

    /// Refuses a machine that is not the saved one. It opens no device.
    pub fn check_machine(
        &self,
        Checked { spec, shape, terms, .. }: &Checked,
    ) -> anyhow::Result<()> {
        let wanted = Machine::of(spec, terms.policy.name(), shape.sizing.vcpus, shape.memory_bytes);
        let (saved, unfit) = (&self.manifest.machine, &self.unfit);
        ensure!(
            *saved == wanted,
            "{unfit}: its guest has {}, and would get {}",
            saved.describe(),
            wanted.describe()
        );
        ensure!(
            spec.own_user || !self.manifest.had_own_user,
            "{unfit}: its tenant had a user of its own; give --own-user"
        );
        Ok(())
    }

    /// Call it once the tenant has opened its disks.
    pub fn check_disks(&mut self, Checked { spec, .. }: &Checked) -> anyhow::Result<()> {
        for disk in &spec.disks {
            let path = disk
                .path
                .clone()
                .context("a saved guest's disks have paths")
                .context(flag::DISK)?;
            let file =
                File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            self.disks.push((path, file));
        }
        match self.caller {
            Some(_) => self.compare_disks(Stamp::may_follow),
            None => self.compare_disks(Stamp::eq),
        }
    }

    fn compare_disks(&self, is_fit: fn(&Stamp, &Stamp) -> bool) -> anyhow::Result<()> {
        let (depth, fault) = match self.caller {
            Some(_) => (
                Depth::Head,
                "is not the disk that the guest has; both tenants have to share one disk, and --disk says where it is here",
            ),
            None => (
                Depth::Whole,
                "has changed since the snapshot, and the guest would corrupt its file system; give --disk a copy from that moment, made with `cp -p`",
            ),
        };
        ensure!(
            self.disks.len() == self.manifest.disks.len(),
            "{}: it has other disks",
            self.unfit
        );
        for ((path, file), saved) in self.disks.iter().zip(&self.manifest.disks) {
            let stamp = forget_cache(file)
                .map_err(Into::into)
                .and_then(|()| Stamp::of(file, depth, &|| Ok(())));
            let stamp = stamp.with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(is_fit(&stamp, saved), "{}: {} {fault}", self.unfit, path.display());
        }
        Ok(())
    }

    pub fn check_devices(&self, iommu: &Iommu) -> anyhow::Result<()> {
        Likeness::check_all(&self.manifest.devices, &iommu.likenesses())
            .map_err(|why| anyhow!("{}: {why}", self.unfit))
    }

    /// Gives `take` each run of the guest's RAM with its address, and returns the engine's state.
    /// A guest that moves has been given up by then, with its disks and its devices.
    pub fn load<T: DeserializeOwned>(
        &mut self,
        iommu: &Iommu,
        mut take: impl FnMut(u64, &[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<T> {
        let Self { unfit, manifest, reader, caller, addresses_to_come, own_policy, .. } = self;
        if let Some(caller) = caller {
            caller.tell(Step::Ready).context("the source has gone")?;
            // The operator's command has spoken so far, and now leaves the connection to the tenant.
            reader.start_over();
            caller.out.lock().0.start_over();
        }
        let take = |piece: Piece| match (piece, &caller) {
            (Piece::Pages(address, bytes), _) => take(address, bytes),
            (Piece::Step(_), None) => Err(misplaced(Kind::Step)),
            (Piece::Step(step), Some(caller)) => match decode(step)? {
                Step::Unswitched => switch(iommu, own_policy.take().ok_or(misplaced(Kind::Step))?),
                Step::Echo => caller.tell(Step::Echo),
                Step::Parked => addresses_to_come.drain(..).try_for_each(|it| it.set()),
                Step::Released(stamps) => {
                    manifest.disks = stamps;
                    Ok(())
                }
                _ => Err(misplaced(Kind::Step)),
            },
        };
        reader.guest(take).with_context(|| unfit.clone())
    }

    /// Call it when the guest is loaded and the disks are locked. The guest may run only if this succeeds.
    pub fn commit(&mut self, tenant: &Tenant) -> anyhow::Result<()> {
        let Some(caller) = &self.caller else { return Ok(()) };
        self.compare_disks(Stamp::eq)?;
        caller
            .tell(Step::Loaded)
            .and_then(|()| Step::Go.await_on(&mut self.reader))
            .context("the source has not let go of the guest")?;
        caller.out.lock().1 = true;
        tenant.take_over();
        // The guest is ours now, whether or not the source hears of that.
        let _ = caller.tell(Step::Going);
        Ok(())
    }

    /// Call it when the vCPUs may run. A thread follows the guest until it has its devices and its own policy.
    pub fn note_started(self, tenant: &Arc<Tenant>) {
        let own_policy = self.own_policy;
        let (tenant, is_parked, caller) = (tenant.clone(), self.manifest.is_parked, self.caller);
        // The source only reports these.
        let link = caller.as_ref().map(|it| it.link.clone());
        let tell = move |step| _ = caller.as_ref().map(|it| it.tell(step));
        tell(Step::Running);
        let follow = move || {
            // A client of the API socket resumes a restored guest when it likes.
            while tenant.life.status().boots == 0 || tenant.life.is_still() {
                thread::sleep(GLANCE);
            }
            tenant.life.say_ready();
            tell(Step::Woken(is_parked.then(|| note_wake(&tenant)).flatten()));
            let go_back =
                |policy| tenant.switching.in_turn(|| switch(&tenant.engine.iommu(), policy)).err();
            let failure = own_policy.and_then(go_back).map(|it| format!("{it:#}"));
            failure.iter().for_each(|failure| log::warn!("{failure}"));
            tell(Step::Settled(failure));
            link.iter().for_each(Link::stop_sending);
        };
        if let Err(error) = thread::Builder::new().name("waking".into()).spawn(follow) {
            log::warn!("cannot follow the guest as it wakes: {error}");
        }
    }
}
