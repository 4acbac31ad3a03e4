//! The flags that describe a tenant, in cloud-hypervisor's syntax.

use std::fmt;
use std::fs::File;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use ringfence_backend::iommu::BalloonConfig;
use ringfence_backend::vfio::{Allowed, Backend};
use ringfence_policies::Policy;
use ringfence_policies::options::{self, OptionError, Pair};

use crate::balloon;
use crate::boot_files::BootFile;
use crate::config_text::host_iommu;
use crate::control::{Label, api};
use crate::disk_file::DiskRequest;
use crate::host::device::locate;
use crate::host_config::HostConfig;
use crate::life::Rules;
use crate::spelling::{self, spelt_out};

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum EngineName {
    /// Built in: direct kernel boot, serial, disks and assigned devices
    #[default]
    Embedded,
    /// The binary from CLOUD_HYPERVISOR, host.toml or PATH, which gets every flag that is not listed here
    CloudHypervisor,
}

impl EngineName {
    pub const ALL: [(&str, Self); 2] =
        [("embedded", Self::Embedded), ("cloud-hypervisor", Self::CloudHypervisor)];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

/// As in cloud-hypervisor.
pub const DEFAULT_MEMORY: u64 = 512 << 20;
/// Linux's own limit on x86, with the closing NUL.
pub const MAX_CMDLINE: usize = 2048;
/// The units give a stop two minutes more.
pub const MAX_STOP_TIMEOUT: Duration = Duration::from_secs(3600);

pub fn open_boot_file(flag: &str, path: &Path) -> anyhow::Result<File> {
    let unreadable = || format!("{flag}: cannot read {} (check the path)", path.display());
    // To open a pipe would wait for its writer.
    let is_file = path.metadata().with_context(unreadable)?.is_file();
    ensure!(is_file, "{flag}: {} is not a regular file; give one", path.display());
    File::open(path).with_context(unreadable)
}

/// Kept as typed: the engine decides which keys it has.
#[derive(Args, Clone, Default)]
pub struct MachineFlags {
    /// A vmlinux with a PVH entry point, a bzImage, or a multiboot ELF file
    #[arg(long)]
    pub kernel: Option<PathBuf>,
    /// The kernel's initramfs
    #[arg(long)]
    pub initramfs: Option<PathBuf>,
    /// The kernel's command line
    #[arg(long, allow_hyphen_values = true)]
    pub cmdline: Option<String>,
    /// [boot=]<vCPUs> [default: boot=1]
    #[arg(long)]
    pub cpus: Option<String>,
    /// [size=]<bytes>[,shared=on][,hugepages=on][,hugepage_size=<bytes>][,prefault=on][,thp=off][,mergeable=on] [default: size=512M]
    #[arg(long)]
    pub memory: Option<String>,
    /// Memory for the host to have back: [size=]<bytes>[,free_page_reporting=on][,deflate_on_oom=on][,unpinned=on]
    #[arg(long)]
    pub balloon: Option<String>,
    /// tty, pty, null, off, file=<path> or socket=<path>. `ringfence logs` has its end in any mode but off [default: null]
    #[arg(long)]
    pub serial: Option<String>,
    /// The virtio console; the embedded engine has none, and takes only off or null
    #[arg(long)]
    pub console: Option<String>,
    /// [path=]<raw image>[,readonly=on][,direct=on], or vhost_user=on,socket=<path>
    #[arg(long, num_args = 1..)]
    pub disk: Vec<String>,
}

impl MachineFlags {
    /// From the short forms that a tenant file takes too, to those of cloud-hypervisor.
    pub fn spell_out(&mut self) -> anyhow::Result<()> {
        let cpus = self.cpus.iter_mut().map(|text| ("--cpus", "boot", text));
        let memory = self.memory.iter_mut().map(|text| ("--memory", "size", text));
        let balloon = self.balloon.iter_mut().map(|text| ("--balloon", "size", text));
        let serial = self.serial.iter_mut().map(|text| ("--serial", "", text));
        let disks = self.disk.iter_mut().map(|text| ("--disk", "path", text));
        for (flag, first_key, text) in cpus.chain(memory).chain(balloon).chain(serial).chain(disks)
        {
            *text = spelt_out(text, first_key, "".as_ref()).context(flag)?;
        }
        Ok(())
    }

    pub fn balloon(&self) -> anyhow::Result<Option<BalloonConfig>> {
        self.balloon.as_deref().map(balloon::parse).transpose().context("--balloon")
    }

    /// Those that have a file. What cannot be read is the engine's to refuse.
    pub fn disk_requests(&self) -> Vec<DiskRequest> {
        let request = |text: &String| {
            let pairs = options::pairs(text).ok()?;
            let find = |key| pairs.iter().find(|pair| pair.key == key);
            let readonly = find("readonly").is_some_and(|pair| pair.toggle() == Ok(true));
            Some(DiskRequest { path: find("path")?.value.into(), readonly, declared_raw: false })
        };
        self.disk.iter().filter_map(request).collect()
    }

    /// Those that the flags name for the guest to start from.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let disks = self.disk_requests().into_iter().map(|disk| disk.path);
        self.boot_files().map(|(_, path)| path).chain(disks)
    }

    pub fn boot_files(&self) -> impl Iterator<Item = BootFile> {
        let flags = [("--kernel", &self.kernel), ("--initramfs", &self.initramfs)];
        flags.into_iter().filter_map(|(flag, path)| Some((flag, path.clone()?)))
    }
}

/// The flags that say how a guest's run may end.
#[derive(Args)]
pub struct EndingFlags {
    /// End the tenant when its guest resets or panics; with 1, unless the guest has given a code
    #[arg(long)]
    pub no_reboot: bool,
    /// Cut the guest off, and exit with 4, if it still runs after this time
    #[arg(long, value_parser = run_timeout)]
    pub timeout: Option<Duration>,
    /// Exit with 1 if the guest ends without a line ringfence-exit=N on its serial console. With one, the exit code is always N
    #[arg(long)]
    pub require_exit_code: bool,
}

impl EndingFlags {
    pub fn rules(&self, boots_a_guest: bool) -> Rules {
        let Self { no_reboot, timeout, require_exit_code } = *self;
        Rules { no_reboot, timeout, require_exit_code, boots_a_guest }
    }
}

/// The flags that say what is protected, and how.
#[derive(Args)]
pub struct ProtectionFlags {
    /// A host device on vfio-pci: [path=]<sysfs path, PCI address or interface>[,iommu=on|off][,id=<name>][,pci_device_id=<slot>]
    #[arg(long, num_args = 1..)]
    pub device: Vec<String>,
    /// One of `ringfence policy list`, then any ,key=value [default: the host's, or bounce]
    #[arg(long)]
    pub policy: Option<String>,
    /// Trap the registers of NICs with a profile under every policy, so that the tenant can switch to software. The embedded engine needs no notice
    #[arg(long)]
    pub may_trap: bool,
    /// The kernel's interface to the IOMMU: type1, iommufd, or auto for iommufd where it can be opened [default: the host's, or auto]
    #[arg(long, value_parser = host_iommu)]
    pub host_iommu: Option<Backend>,
    /// Run without seccomp and Landlock
    #[arg(long)]
    pub no_sandbox: bool,
    /// Start as root, and run as a user of this tenant's own, which gets only its devices and files
    #[arg(long)]
    pub own_user: bool,
    /// How long the guest has to power off after SIGTERM. 0 cuts it off at once [default: 30s to react, and then 5min in all]
    #[arg(long, value_parser = stop_timeout)]
    pub stop_timeout: Option<Duration>,
    /// For picking tenants: key=value
    #[arg(long)]
    pub label: Vec<Label>,
}

/// How a tenant's devices are opened, whenever they are added.
#[derive(Clone, Copy, Default)]
pub struct Assignment {
    pub may_trap: bool,
    pub host_iommu: Backend,
    pub allowed: Allowed,
    pub allow_mmio_stale_data: bool,
}

impl ProtectionFlags {
    pub fn assignment(&self, host: &HostConfig) -> Assignment {
        Assignment {
            may_trap: self.may_trap || host.may_trap,
            host_iommu: self.host_iommu.unwrap_or(host.host_iommu),
            allowed: host.allowed,
            allow_mmio_stale_data: host.allow_mmio_stale_data,
        }
    }
}

/// As for systemd, a bare number is seconds.
fn time(key: &str, text: &str, range: RangeInclusive<Duration>) -> options::Result<Duration> {
    let value = if text.parse::<u32>().is_ok() { &format!("{text}s") } else { text };
    Pair { key, value }.duration(range)
}

pub fn stop_timeout(text: &str) -> options::Result<Duration> {
    time("stop_timeout", text, Duration::ZERO..=MAX_STOP_TIMEOUT)
}

pub fn run_timeout(text: &str) -> options::Result<Duration> {
    time("timeout", text, Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600))
}

/// Of a guest's memory.
pub fn memory_size(text: &str) -> anyhow::Result<u64> {
    spelling::bytes("size", text.trim())
}

/// For how long something is watched or tried.
pub fn span(text: &str) -> options::Result<Duration> {
    time("for", text, Duration::from_secs(1)..=Duration::from_millis(api::MAX_TRIAL_MS))
}

/// One `--device`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceFlag {
    pub path: PathBuf,
    /// Whether the guest sees an IOMMU in front of it.
    pub iommu: bool,
    pub slot: Option<u8>,
    /// What cloud-hypervisor's API calls it.
    pub id: Option<String>,
}

/// The value of `pci_device_id=`. Slot 0 is the host bridge's.
pub fn slot(pair: &Pair) -> options::Result<u8> {
    Ok(pair.number(1..=31)? as u8)
}

impl DeviceFlag {
    /// `honour_iommu` is false for cloud-hypervisor's callers, whose default is `iommu=off`.
    pub fn parse_all(
        texts: &[String],
        policy: &Policy,
        honour_iommu: bool,
    ) -> options::Result<Vec<Self>> {
        let mut flags =
            texts.iter().map(|text| Self::parse(text)).collect::<Result<Vec<_>, _>>()?;
        flags.iter_mut().for_each(|flag| flag.iommu |= !honour_iommu);
        if flags.iter().any(|flag| !flag.iommu) && !policy.maps_all_ram() {
            return Err(OptionError::new(format!(
                "iommu=off hides the IOMMU that {} needs; remove it, or use --policy direct-map",
                policy.name()
            )));
        }
        Ok(flags)
    }

    pub fn parse(text: &str) -> options::Result<Self> {
        let (mut path, mut iommu, mut slot, mut id) = (None, true, None, None);
        let find = |name: &str| locate(name).map_err(OptionError::new);
        let is_bare = options::split(text)?.first().is_some_and(|first| !first.contains('='));
        for (index, pair) in options::pairs(text)?.into_iter().enumerate() {
            match &*pair.key.to_lowercase() {
                _ if is_bare && index == 0 => path = Some(find(pair.key)?),
                "path" if path.is_some() => {
                    return Err(OptionError::new("two devices are named; keep one"));
                }
                "path" => path = Some(find(pair.text()?)?),
                "iommu" => iommu = pair.toggle()?,
                "pci_device_id" => slot = Some(self::slot(&pair)?),
                "id" => id = Some(pair.text()?.into()),
                "pci_segment" if pair.value == "0" => {}
                "pci_segment" => return Err(pair.invalid("0, the only segment that is protected")),
                key => {
                    let known = ["path", "iommu", "id", "pci_device_id"];
                    return Err(OptionError::unknown("key", key, &known));
                }
            }
        }
        let missing = "path= is missing; give one such as path=/sys/bus/pci/devices/0000:03:00.0";
        Ok(Self { path: path.ok_or(OptionError::new(missing))?, iommu, slot, id })
    }
}

impl fmt::Display for DeviceFlag {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "path={},iommu={}",
            self.path.display(),
            if self.iommu { "on" } else { "off" }
        )?;
        self.id.iter().try_for_each(|id| write!(out, ",id={id}"))?;
        self.slot.iter().try_for_each(|slot| write!(out, ",pci_device_id={slot}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, policy: &str) -> options::Result<DeviceFlag> {
        Ok(DeviceFlag::parse_all(&[text.into()], &policy.parse().unwrap(), true)?.remove(0))
    }

    #[test]
    fn the_iommu_is_on_unless_direct_map_turns_it_off() {
        assert!(parse("path=/d", "persistent").unwrap().iommu);
        assert!(!parse("path=/d,iommu=off", "direct-map").unwrap().iommu);
        let error = parse("path=/d,iommu=off", "persistent").unwrap_err().to_string();
        assert!(error.contains("--policy direct-map"), "{error}");
    }

    #[test]
    fn mistakes_name_their_fix() {
        for (text, fix) in [
            ("no-such-nic0", "ringfence device list"),
            ("pth=/d", "did you mean \"path\""),
            ("iommu=on", "path= is missing"),
            ("path=/d,pci_device_id=0", "from 1 to 31"),
        ] {
            let error = parse(text, "persistent").unwrap_err().to_string();
            assert!(error.contains(fix), "{text}: {error}");
        }
    }
}
