//! What the embedded engine cannot do with a spec. It has fewer keys than cloud-hypervisor.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use ringfence_policies::PAGE_SIZE;
use ringfence_policies::options::{OptionError, Result, format_size};

use crate::config::{CpuSpec, DiskSpec, KeyValues, MemorySpec, TenantSpec, flag};
use crate::engines::raw_disk::{ImageConfig, SERIAL_SIZE};

/// APIC id 255 is the broadcast address.
const MAX_VCPUS: u32 = 255;
const MEMORY_SIZES: std::ops::RangeInclusive<u64> = 4 << 20..=64 << 40;
const MEMORY_KEYS: [&str; 7] =
    ["size", "shared", "hugepages", "hugepage_size", "prefault", "thp", "mergeable"];
const DISK_KEYS: [&str; 10] = [
    "path",
    "readonly",
    "direct",
    "image_type",
    "serial",
    "sector_size",
    "vhost_user",
    "socket",
    "id",
    "pci_device_id",
];

pub struct Config {
    pub vcpus: u8,
    pub memory: MemorySpec,
    /// Each disk with the slot that it names.
    pub disks: Vec<(DiskSource, Option<u8>)>,
}

#[derive(Debug)]
pub enum DiskSource {
    Image(ImageConfig),
    VhostUser(PathBuf),
}

impl Config {
    pub fn of(spec: &TenantSpec) -> anyhow::Result<Self> {
        if let Some(flag) = spec.key_of_cloud_hypervisor() {
            bail!("the embedded engine has no {flag}; use --engine cloud-hypervisor");
        }
        let disks = spec.disks.iter().map(|disk| disk_source(disk).map(|it| (it, disk.slot)));
        let disks = disks.collect::<Result<_>>().context(flag::DISK)?;
        let memory = spec.memory.clone().unwrap_or_default();
        check_memory(&memory).context(flag::MEMORY)?;
        if spec.disks.iter().any(|disk| disk.vhost_user) && !memory.shared && !memory.hugepages {
            let fix =
                "a vhost-user disk's server must see the guest's RAM; add shared=on to --memory";
            return Err(anyhow!(fix).context(flag::DISK));
        }
        if spec
            .console
            .as_ref()
            .is_some_and(|it| !["off", "null"].map(KeyValues::word).contains(it))
        {
            let fix = "the embedded engine has no virtio console; use --serial, or --engine cloud-hypervisor";
            return Err(anyhow!(fix).context(flag::CONSOLE));
        }
        let vcpus = vcpus(&spec.cpus.clone().unwrap_or_default()).context(flag::CPUS)?;
        Ok(Self { vcpus, memory, disks })
    }
}

fn refuse_other_keys(written: &KeyValues, known: &[&str]) -> Result<()> {
    written.refuse_other_keys(known).map_err(|error| {
        OptionError::new(format!(
            "{error} (for cloud-hypervisor's others, add --engine cloud-hypervisor)"
        ))
    })
}

/// Refuses the key's value, if it was written and is unfit.
fn require(written: &KeyValues, key: &str, is_fit: bool, wanted: &str) -> Result<()> {
    written.get(key).filter(|_| !is_fit).map_or(Ok(()), |pair| Err(pair.invalid(wanted)))
}

fn vcpus(CpuSpec { boot, max, written }: &CpuSpec) -> Result<u8> {
    refuse_other_keys(written, &["boot", "max", "affinity"])?;
    require(written, "boot", *boot <= MAX_VCPUS, &format!("a whole number from 1 to {MAX_VCPUS}"))?;
    (max == boot).then_some(*boot as u8).ok_or(OptionError::new(
        "the embedded engine cannot add vCPUs; make max= equal boot=, or use --engine cloud-hypervisor",
    ))
}

fn check_memory(memory: &MemorySpec) -> Result<()> {
    let MemorySpec { size, hugepage_size, written, .. } = memory;
    refuse_other_keys(written, &MEMORY_KEYS)?;
    let [low, high] = [*MEMORY_SIZES.start(), *MEMORY_SIZES.end()].map(format_size);
    let is_fit = MEMORY_SIZES.contains(size) && size.is_multiple_of(PAGE_SIZE);
    require(written, "size", is_fit, &format!("a multiple of 4K from {low} to {high}"))?;
    require(
        written,
        "hugepage_size",
        matches!(hugepage_size, Some(0x20_0000 | 0x4000_0000)),
        "2M or 1G",
    )?;
    match hugepage_size.is_some() && !memory.hugepages {
        true => Err(OptionError::new("hugepage_size= needs hugepages=on; add it")),
        false => Ok(()),
    }
}

fn disk_source(disk: &DiskSpec) -> Result<DiskSource> {
    let DiskSpec { written, serial, .. } = disk;
    refuse_other_keys(written, &DISK_KEYS)?;
    written.read("image_type", |pair| pair.choice(&[("raw", ())]))?;
    let is_short = serial.as_ref().is_none_or(|serial| serial.len() <= SERIAL_SIZE);
    require(
        written,
        "serial",
        is_short,
        &format!("up to {SERIAL_SIZE} bytes, which is all that a guest gets"),
    )?;
    match (ImageConfig::of(disk), &disk.socket) {
        (Some(image), None) => Ok(DiskSource::Image(image)),
        (_, Some(socket)) if disk.vhost_user && disk.path.is_none() => match disk.readonly {
            false => Ok(DiskSource::VhostUser(socket.clone())),
            true => Err(OptionError::new(
                "readonly=on cannot bind a vhost-user server; make its export read-only instead",
            )),
        },
        _ => Err(OptionError::new("give either path=, or vhost_user=on and socket=")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(flags: &str) -> anyhow::Result<Config> {
        let engine_flags = flags.split_whitespace().collect();
        let mut spec = TenantSpec { engine_flags, ..Default::default() };
        spec.adopt_engine_flags().and_then(|()| Config::of(&spec))
    }

    #[test]
    fn defaults_are_cloud_hypervisors() {
        let Config { vcpus, memory, .. } = config("").unwrap();
        assert_eq!((vcpus, memory.size, memory.shared, memory.thp), (1, 512 << 20, false, true));
    }

    #[test]
    fn mistakes_name_their_fix() {
        for (flags, fix) in [
            ("--cpus 256", "from 1 to 255"),
            ("--cpus boot=1,max=2", "make max= equal boot="),
            ("--cpus topology=1:1:1:1", "--engine cloud-hypervisor"),
            ("--memory size=1M", "from 4M"),
            ("--memory hugepage=on", "did you mean \"hugepages\""),
            ("--memory hugepage_size=2M", "hugepages=on"),
            ("--disk vhost_user=on", "socket="),
            ("--disk path=a,vhost_user=on,socket=b", "either"),
            ("--console tty", "no virtio console"),
        ] {
            let error = format!("{:#}", config(flags).err().unwrap());
            assert!(error.contains(fix), "{flags}: {error}");
        }
    }
}
