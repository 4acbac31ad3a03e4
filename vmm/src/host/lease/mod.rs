//! Devices that a launch takes from the host, and that go back as they were when their tenant lets go.
//!
//! A lease is a file that says how the device was. It is written before anything changes. The launch
//! locks it until the tenant has opened the device, so a lease that is unlocked, on a device that is
//! closed, has ended. A small root process waits for that and gives the device back. In case that
//! process is killed too, each launch first gives back the devices of all ended leases.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use rustix::fs::{FlockOperation, flock};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::device::{Device, RECORDS, in_use_by, names_in};
use super::handover;
use super::virtual_functions::{PhysicalFunction, VfSettings};
use crate::process::TenantName;

mod address;
mod picking;

pub use address::{AddressToCome, withdraw_address};

/// A tenant that has just ended takes a moment to give its devices back.
pub const BUSY_PATIENCE: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_millis(250);
const GIVING_BACK_PATIENCE: Duration = Duration::from_secs(20);
const SUFFIX: &str = ".lease";

/// What a launch has to do before it can open a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Taking {
    /// The device is on vfio-pci already.
    #[default]
    Nothing,
    /// The launch moves the device to vfio-pci.
    Managed,
    /// The launch picks a VF of the device at this sysfs path.
    VirtualFunction { pf: PathBuf, settings: VfSettings },
}

fn find(path: &Path) -> anyhow::Result<Device> {
    Device::find(&path.to_string_lossy())
}

impl Taking {
    /// Refuses what cannot be taken whatever other tenants do. It changes nothing.
    pub fn check(&self, path: &Path) -> anyhow::Result<()> {
        match self {
            Self::Nothing => Ok(()),
            Self::Managed => handover::check_bind(&find(path)?, false).map_err(|error| {
                anyhow!("managed=on takes only what `ringfence device bind` would, and that says: {error:#}")
            }),
            Self::VirtualFunction { pf, .. } => PhysicalFunction::new(find(pf)?).map(drop),
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Terms {
    tenant: String,
    earlier_driver: Option<String>,
    earlier_settings: Option<VfSettings>,
    /// What a VF is to have once its guest has come from elsewhere.
    awaited_settings: Option<VfSettings>,
}

/// Keep this until the tenant has opened the device.
pub struct Lease {
    file: File,
    pub address_to_come: Option<AddressToCome>,
}

/// Who takes a device.
#[derive(Clone, Copy)]
pub struct Taker<'a> {
    pub tenant: &'a TenantName,
    /// The device's place among those of a launch.
    pub place: Option<usize>,
    /// The name of the tenant whose guest is to move to this one.
    pub awaits: Option<&'a str>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked helper may have the file too, so closing it is not enough.
        let _ = flock(&self.file, FlockOperation::Unlock);
    }
}

/// A refusal that may end within this time.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Busy(String, Duration);

fn patience_for(error: &anyhow::Error) -> Duration {
    error.downcast_ref().map_or(Duration::ZERO, |Busy(_, patience)| *patience)
}

fn path_of(address: &str) -> PathBuf {
    Path::new(RECORDS).join(format!("{address}{SUFFIX}"))
}

fn terms_of(address: &str) -> anyhow::Result<Terms> {
    Ok(serde_json::from_slice(&fs::read(path_of(address))?)?)
}

/// Only root can open these files, so that nobody else can hold their locks.
fn create_locked(name: &str) -> io::Result<File> {
    let path = Path::new(RECORDS).join(name);
    File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
    let file = File::open(path)?;
    flock(&file, FlockOperation::LockExclusive)?;
    Ok(file)
}

fn check_is_not_leased(device: &Device) -> anyhow::Result<()> {
    let address = &device.address;
    match terms_of(address) {
        _ if !path_of(address).exists() => Ok(()),
        Ok(terms) if device.is_in_use() => {
            bail!(Busy(in_use_by(address, &terms.tenant), BUSY_PATIENCE))
        }
        _ => bail!(Busy(
            format!(
                "{address} was taken for another tenant, and is not back yet; `ringfence device tidy`, as root, says why"
            ),
            GIVING_BACK_PATIENCE
        )),
    }
}

/// The lock under which leases begin.
struct Turn<'a> {
    tenant: &'a TenantName,
    _lock: File,
}

impl<'a> Turn<'a> {
    fn take(tenant: &'a TenantName) -> anyhow::Result<Self> {
        let lock = fs::create_dir_all(RECORDS).and_then(|()| create_locked("lock"));
        Ok(Self { tenant, _lock: lock.with_context(|| format!("cannot lock {RECORDS}"))? })
    }

    /// Moves the device to vfio-pci, for as long as the lease lasts.
    fn begin(
        &self,
        device: &Device,
        earlier_settings: Option<VfSettings>,
        awaited_settings: Option<VfSettings>,
    ) -> anyhow::Result<Lease> {
        let (tenant, earlier_driver) = (self.tenant.to_string(), device.driver.clone());
        // The lease gets its name only when it is whole and locked.
        let mut lease = Lease { file: create_locked("draft")?, address_to_come: None };
        let draft = Path::new(RECORDS).join("draft");
        fs::write(
            &draft,
            serde_json::to_vec(&Terms {
                tenant,
                earlier_driver,
                earlier_settings,
                awaited_settings,
            })?,
        )?;
        fs::rename(draft, path_of(&device.address))?;
        let line =
            start_keeper(&device.address).context("cannot start the process that gives it back")?;
        lease.address_to_come = awaited_settings.map(|_| AddressToCome(line));
        handover::bind(device).map(|()| lease)
    }
}

/// Does nothing to a device that is no VF.
fn apply(device: &Device, settings: Option<&VfSettings>) -> anyhow::Result<()> {
    let (Some(settings), Some(pf), Some(number)) = (settings, &device.pf, device.vf) else {
        return Ok(());
    };
    PhysicalFunction::new(Device::find(pf)?)?.apply(number, settings)
}

fn give_back(device: &Device, terms: &Terms) -> anyhow::Result<()> {
    apply(device, terms.earlier_settings.as_ref())?;
    handover::move_to(device, terms.earlier_driver.as_deref())
}

/// Holds no lock but the lease's own, because a tenant can keep an unbind waiting.
/// A device that cannot go back keeps its lease, so that no other tenant gets it.
fn end_if_over(address: &str) -> anyhow::Result<()> {
    let Ok(lease) = File::open(path_of(address)) else { return Ok(()) };
    let is_ours = flock(&lease, FlockOperation::NonBlockingLockExclusive).is_ok();
    if !is_ours || lease.metadata()?.nlink() == 0 {
        return Ok(());
    }
    match Device::at(address) {
        Some(device) if device.is_in_use() => return Ok(()),
        Some(device) => give_back(&device, &terms_of(address)?)?,
        // The VF has been removed.
        None => {}
    }
    // A launch that was killed early has made no record.
    let _ = fs::remove_file(Path::new(RECORDS).join(address));
    Ok(fs::remove_file(path_of(address))?)
}

/// Returns a line to it.
fn start_keeper(address: &str) -> anyhow::Result<UnixStream> {
    let (mut command, (ours, theirs)) = (Command::new("/proc/self/exe"), UnixStream::pair()?);
    command
        .arg0("ringfence")
        .args(["device", "tidy", "--after", address])
        .env_remove("NOTIFY_SOCKET");
    let status = command
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()?;
    ensure!(status.success(), "it has ended with {status}");
    Ok(ours)
}

/// The keeper's work: it goes into the background, and ends when this device's lease has.
pub fn keep(address: &str) -> anyhow::Result<()> {
    let lease = File::open(path_of(address))?;
    // It was started as /proc/self/exe, so `ps` would call it exe.
    rustix::thread::set_name(c"ringfence-lease")?;
    let mut line = Some(io::stdin().as_fd().try_clone_to_owned()?.into());
    nix::unistd::daemon(false, false)?;
    let mut pause = GLANCE;
    while lease.metadata()?.nlink() > 0 {
        address::serve_for(pause, &mut line, address);
        // A driver may refuse a setting for as long as its link is down.
        pause = end_if_over(address).map_or((2 * pause).min(GIVING_BACK_PATIENCE), |()| GLANCE);
    }
    Ok(())
}

/// Waits until the keeper of a device that was just closed has given it back, if it has one.
pub fn await_end(address: &str) -> anyhow::Result<()> {
    let start = Instant::now();
    while path_of(address).exists() {
        ensure!(
            start.elapsed() < GIVING_BACK_PATIENCE,
            "{address} is not back as it was yet; `ringfence device tidy` says why"
        );
        thread::sleep(GLANCE / 10);
    }
    Ok(())
}

/// Gives back the devices whose tenants have let go of them. One failure does not stop the rest.
pub fn tidy() -> anyhow::Result<()> {
    let end = |address| end_if_over(address).with_context(|| format!("cannot give {address} back"));
    let names = names_in(RECORDS);
    names.iter().filter_map(|name| name.strip_suffix(SUFFIX)).map(end).fold(Ok(()), Result::and)
}

fn try_to_take(
    taker: Taker,
    path: &mut PathBuf,
    taking: &mut Taking,
) -> anyhow::Result<Option<Lease>> {
    match taking {
        // Opening a device that is not there fails with a message of its own.
        Taking::Nothing => find(path).iter().try_for_each(check_is_not_leased).map(|()| None),
        _ if !geteuid().is_root() => {
            bail!("pf= and managed=on change the host's devices; run this as root")
        }
        Taking::Managed => {
            let (turn, device) = (Turn::take(taker.tenant)?, find(path)?);
            check_is_not_leased(&device)?;
            taking.check(path)?;
            (!device.is_on_vfio()).then(|| turn.begin(&device, None, None)).transpose()
        }
        Taking::VirtualFunction { pf, settings } => {
            let (vf, lease) =
                picking::take_function(&Turn::take(taker.tenant)?, taker, find(pf)?, settings)?;
            *path = vf.path();
            Ok(Some(lease))
        }
    }
}

/// Makes a device ready to be opened. For a VF, it notes in `path` and `taking` what it has picked.
pub fn take(
    taker: Taker,
    path: &mut PathBuf,
    taking: &mut Taking,
) -> anyhow::Result<Option<Lease>> {
    tidy().unwrap_or_else(|error| log::warn!("{error:#}"));
    let start = Instant::now();
    loop {
        match try_to_take(taker, path, taking) {
            Err(error) if start.elapsed() < patience_for(&error) => thread::sleep(GLANCE),
            result => return result,
        }
        // The first try has told of a failure.
        let _ = tidy();
    }
}
