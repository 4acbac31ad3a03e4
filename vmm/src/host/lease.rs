//! Devices that a launch takes from the host, and that go back as they were when their tenant lets go.
//!
//! A lease is a file that says how the device was. It is written before anything changes. The launch
//! locks it until the tenant has opened the device, so a lease that is unlocked, on a device that is
//! closed, has ended. A small root process waits for that and gives the device back. In case that
//! process is killed too, each launch first gives back the devices of all ended leases.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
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
use super::mac::Mac;
use super::virtual_functions::{PhysicalFunction, VfSettings};
use crate::process::TenantName;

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

impl Taking {
    /// Refuses what cannot be taken whatever other tenants do. It changes nothing.
    pub fn check(&self, path: &Path) -> anyhow::Result<()> {
        let find = |path: &Path| Device::find(&path.to_string_lossy());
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
    was_on_vfio: bool,
    earlier_settings: Option<VfSettings>,
}

/// Keep this until the tenant has opened the device.
pub struct Lease(File);

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked helper may have the file too, so closing it is not enough.
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}

/// A refusal that may end in a moment.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Busy(String);

fn path_of(address: &str) -> PathBuf {
    Path::new(RECORDS).join(format!("{address}{SUFFIX}"))
}

fn is_leased(device: &Device) -> bool {
    path_of(&device.address).exists()
}

fn terms_of(address: &str) -> anyhow::Result<Terms> {
    Ok(serde_json::from_slice(&fs::read(path_of(address))?)?)
}

/// Only root can open these files, so that nobody else can hold their locks.
fn create(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

/// The lock under which leases begin and end.
struct Turn(#[expect(dead_code, reason = "it is only held")] File);

impl Turn {
    fn take() -> anyhow::Result<Self> {
        let lock = || {
            fs::create_dir_all(RECORDS)?;
            let file = create(&Path::new(RECORDS).join("lock"))?;
            flock(&file, FlockOperation::LockExclusive)?;
            io::Result::Ok(Self(file))
        };
        lock().with_context(|| format!("cannot lock {RECORDS}; run this as root"))
    }

    fn end_if_over(&self, address: &str) -> anyhow::Result<()> {
        let Ok(lease) = File::open(path_of(address)) else { return Ok(()) };
        let device = Device::at(address);
        let is_launching = flock(&lease, FlockOperation::NonBlockingLockExclusive).is_err();
        if is_launching || device.as_ref().is_some_and(Device::is_in_use) {
            return Ok(());
        }
        match (device, terms_of(address)) {
            (Some(device), Ok(terms)) => give_back(&device, &terms)?,
            // The VF has been removed.
            (None, _) => _ = fs::remove_file(Path::new(RECORDS).join(address)),
            // The launch was killed before it changed anything.
            (_, Err(_)) => {}
        }
        Ok(fs::remove_file(path_of(address))?)
    }

    /// A device that cannot go back keeps its lease, so that no other tenant gets it.
    fn end_all_that_are_over(&self) -> anyhow::Result<()> {
        let end = |address: &str| {
            self.end_if_over(address).with_context(|| format!("cannot give {address} back"))
        };
        let names = names_in(RECORDS);
        Vec::from_iter(names.iter().filter_map(|name| name.strip_suffix(SUFFIX)).map(end))
            .into_iter()
            .collect()
    }

    fn begin(
        &self,
        tenant: &TenantName,
        device: &Device,
        earlier_settings: Option<VfSettings>,
    ) -> anyhow::Result<Lease> {
        let (path, was_on_vfio) = (path_of(&device.address), device.is_on_vfio());
        let terms = Terms { tenant: tenant.to_string(), was_on_vfio, earlier_settings };
        create(&path)?.write_all(&serde_json::to_vec(&terms)?)?;
        let lease = Lease(File::open(path)?);
        flock(&lease.0, FlockOperation::LockExclusive)?;
        start_keeper(&device.address).context("cannot start the process that gives it back")?;
        handover::bind(device).map(|()| lease)
    }

    fn take_function(
        &self,
        tenant: &TenantName,
        pf: &Path,
        wanted: &VfSettings,
    ) -> anyhow::Result<(Device, Lease)> {
        let pf = PhysicalFunction::new(Device::find(&pf.to_string_lossy())?)?;
        pf.prepare()?;
        let (name, settings) = (&pf.interface, pf.settings()?);
        let mut functions = Vec::from_iter((0..).zip(pf.functions()));
        let has_mac = |number: u32, mac| settings.get(&number).is_some_and(|it| it.mac == mac);
        let mut derived = (0..).map(|nth| pf.mac_for(&format!("{tenant} {nth}")));
        let is_unused = |mac: &Mac| {
            !functions.iter().any(|(number, vf)| has_mac(*number, *mac) && is_leased(vf))
        };
        let mac = Some(wanted.mac)
            .filter(Mac::is_set)
            .or_else(|| derived.find(is_unused))
            .unwrap_or_default();

        // Two VFs with one address would take each other's packets. So if one has it, only that one will do.
        let twin = settings.iter().find(|(_, it)| (it.mac, it.vlan) == (mac, wanted.vlan));
        functions.retain(|(number, _)| twin.is_none_or(|(twin, _)| twin == number));
        let mut obstacles = Vec::new();
        for (number, device) in functions {
            if let Err(obstacle) = check_is_free(&device) {
                obstacles.push(obstacle);
                continue;
            }
            let lease = self.begin(tenant, &device, settings.get(&number).copied())?;
            return pf.apply(number, &VfSettings { mac, ..*wanted }).map(|()| (device, lease));
        }
        let count = obstacles.len();
        Err(obstacles.into_iter().next().unwrap_or(anyhow!("it has none")).context(match twin {
            Some((number, _)) => format!("VF {number} of {name} has {mac} already"),
            None => format!("none of the {count} virtual functions of {name} is free, for example"),
        }))
    }

    fn take_device(
        &self,
        tenant: &TenantName,
        path: &mut PathBuf,
        taking: &Taking,
    ) -> anyhow::Result<Option<Lease>> {
        self.end_all_that_are_over().unwrap_or_else(|error| log::warn!("{error:#}"));
        if let Taking::VirtualFunction { pf, settings } = taking {
            let (device, lease) = self.take_function(tenant, pf, settings)?;
            *path = device.path();
            return Ok(Some(lease));
        }
        let device = Device::find(&path.to_string_lossy())?;
        check_is_not_leased(&device)?;
        if *taking == Taking::Nothing || device.is_on_vfio() {
            return Ok(None);
        }
        taking.check(path)?;
        self.begin(tenant, &device, None).map(Some)
    }
}

fn check_is_not_leased(device: &Device) -> anyhow::Result<()> {
    match terms_of(&device.address) {
        Ok(terms) => bail!(Busy(in_use_by(&device.address, &terms.tenant))),
        Err(_) => Ok(()),
    }
}

fn check_is_free(vf: &Device) -> anyhow::Result<()> {
    let address = &vf.address;
    check_is_not_leased(vf)?;
    ensure!(!vf.is_in_use(), Busy(format!("{address} is in use by another process")));
    ensure!(
        !vf.is_on_vfio() || vf.record().is_none(),
        "{address} was set aside by `ringfence device bind`; release it"
    );
    ensure!(vf.groupmates().is_empty(), "{address} shares its IOMMU group with other devices");
    handover::check_bind(vf, false).map_err(|error| anyhow!("{error:#}"))
}

fn give_back(device: &Device, terms: &Terms) -> anyhow::Result<()> {
    if let (Some(settings), Some(pf), Some(number)) =
        (&terms.earlier_settings, &device.pf, device.vf)
    {
        PhysicalFunction::new(Device::find(pf)?)?.apply(number, settings)?;
    }
    match terms.was_on_vfio {
        true if device.is_on_vfio() => handover::renew(device),
        _ => handover::release(device),
    }
}

fn start_keeper(address: &str) -> anyhow::Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("ringfence")
        .args(["device", "tidy", "--after", address])
        .env_remove("NOTIFY_SOCKET");
    let status =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
    ensure!(status.success(), "it has ended with {status}");
    Ok(())
}

/// The keeper's work: it goes into the background, and ends when this device's lease has.
pub fn keep(address: &str) -> anyhow::Result<()> {
    let lease = File::open(path_of(address))?;
    nix::unistd::daemon(false, false)?;
    while lease.metadata()?.nlink() > 0 {
        thread::sleep(GLANCE);
        if Device::at(address).is_some_and(|device| device.is_in_use()) {
            continue;
        }
        Turn::take()?.end_if_over(address)?;
    }
    Ok(())
}

/// Gives the keeper of a device that was just closed the time to give it back.
pub fn await_end(address: &str) {
    let start = Instant::now();
    while path_of(address).exists() && start.elapsed() < GIVING_BACK_PATIENCE {
        thread::sleep(GLANCE / 10);
    }
}

/// Gives back the devices whose tenants have let go of them.
pub fn tidy() -> anyhow::Result<()> {
    match names_in(RECORDS).iter().any(|name| name.ends_with(SUFFIX)) {
        true => Turn::take()?.end_all_that_are_over(),
        false => Ok(()),
    }
}

/// Makes a device ready to be opened. For a VF, it sets `path` to the one that it has picked.
pub fn take(
    tenant: &TenantName,
    path: &mut PathBuf,
    taking: &Taking,
) -> anyhow::Result<Option<Lease>> {
    let start = Instant::now();
    loop {
        let is_leased = || Device::find(&path.to_string_lossy()).is_ok_and(|it| is_leased(&it));
        let result = match taking {
            Taking::Nothing if !is_leased() => return Ok(None),
            _ if geteuid().is_root() => Turn::take()?.take_device(tenant, path, taking),
            Taking::Nothing => Err(anyhow!(Busy(format!(
                "{} is in use by another tenant, or still has its settings; `ringfence device tidy`, as root, takes those back",
                path.display()
            )))),
            _ => bail!("pf= and managed=on change the host's devices; run this as root"),
        };
        match result {
            Err(error) if error.is::<Busy>() && start.elapsed() < BUSY_PATIENCE => {
                thread::sleep(GLANCE)
            }
            result => return result,
        }
    }
}
