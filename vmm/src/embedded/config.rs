//! What the embedded engine makes of the machine's flags.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use ringfence_backend::iommu::BalloonConfig;
use ringfence_policies::PAGE_SIZE;
use ringfence_policies::options::{self, OptionError, Result, format_size};

use crate::console::SerialMode;
use crate::disk_file::{ImageConfig, SERIAL_SIZE};
use crate::flags::DEFAULT_MEMORY;
use crate::flags::{self, MachineFlags};
use crate::sandbox::Files;

/// APIC id 255 is the broadcast address.
const MAX_VCPUS: u32 = 255;
const MEMORY_SIZES: std::ops::RangeInclusive<u64> = 4 << 20..=64 << 40;

pub struct Config {
    pub boot: BootConfig,
    pub vcpus: u8,
    pub memory: MemoryConfig,
    pub balloon: Option<BalloonConfig>,
    pub serial: SerialMode,
    pub disks: Vec<DiskConfig>,
}

pub struct BootConfig {
    pub kernel: PathBuf,
    pub initramfs: Option<PathBuf>,
    pub cmdline: String,
}

#[derive(Debug, Default)]
pub struct MemoryConfig {
    pub size: u64,
    pub shared: bool,
    pub hugepages: bool,
    /// `None` for the host's default size.
    pub hugepage_size: Option<u64>,
    pub prefault: bool,
    pub thp: bool,
    pub mergeable: bool,
}

#[derive(Debug)]
pub struct DiskConfig {
    pub source: DiskSource,
    pub slot: Option<u8>,
}

#[derive(Debug)]
pub enum DiskSource {
    Image(ImageConfig),
    VhostUser(PathBuf),
}

impl Config {
    pub fn parse(flags: &MachineFlags) -> anyhow::Result<Self> {
        let text = |flag: &Option<String>| flag.clone().unwrap_or_default();
        let disks = flags.disks().context("--disk")?;
        let memory = parse_memory(&text(&flags.memory)).context("--memory")?;
        let vhost_user = disks.iter().any(|disk| matches!(disk.source, DiskSource::VhostUser(_)));
        ensure!(
            !vhost_user || memory.shared || memory.hugepages,
            "a vhost-user disk's server must see the guest's RAM; add shared=on to --memory"
        );
        ensure!(
            matches!(flags.console.as_deref(), None | Some("off" | "null")),
            "--console: the embedded engine has no virtio console; use --serial, or --engine cloud-hypervisor"
        );
        Ok(Self {
            vcpus: parse_cpus(&text(&flags.cpus)).context("--cpus")?,
            serial: SerialMode::parse(flags.serial.as_deref()).context("--serial")?,
            boot: BootConfig {
                kernel: flags.kernel.clone().context("there is nothing to boot; give --kernel")?,
                initramfs: flags.initramfs.clone(),
                cmdline: text(&flags.cmdline),
            },
            memory,
            balloon: flags.balloon()?,
            disks,
        })
    }

    pub fn has_disk_server(&self) -> bool {
        self.disks.iter().any(|disk| matches!(disk.source, DiskSource::VhostUser(_)))
    }

    /// Those that a launch opens.
    pub fn add_files(&self, mut files: Files) -> Files {
        files.read_and_write("/dev/kvm");
        self.serial.add_files(&mut files);
        for disk in &self.disks {
            match &disk.source {
                DiskSource::Image(image) if image.file.readonly => files.read(&image.file.path),
                DiskSource::Image(image) => files.read_and_write(&image.file.path),
                DiskSource::VhostUser(_) => {}
            }
        }
        files
    }
}

impl MachineFlags {
    fn disks(&self) -> Result<Vec<DiskConfig>> {
        self.disk.iter().map(|text| parse_disk(text)).collect()
    }
}

fn unknown_key(key: &str, known: &[&str]) -> OptionError {
    let error = OptionError::unknown("key", key, known);
    OptionError::new(format!(
        "{error} (for cloud-hypervisor's others, add --engine cloud-hypervisor)"
    ))
}

fn parse_cpus(text: &str) -> Result<u8> {
    let (mut boot, mut max) = (1, None);
    for pair in options::pairs(text)? {
        match pair.key {
            "boot" => boot = pair.number(1..=MAX_VCPUS)?,
            "max" => max = Some(pair.number(1..=MAX_VCPUS)?),
            key => return Err(unknown_key(key, &["boot", "max"])),
        }
    }
    if max.is_some_and(|max| max != boot) {
        return Err(OptionError::new(
            "the embedded engine cannot add vCPUs; make max= equal boot=, or use --engine cloud-hypervisor",
        ));
    }
    Ok(boot as u8)
}

fn parse_memory(text: &str) -> Result<MemoryConfig> {
    const KEYS: [&str; 7] =
        ["size", "shared", "hugepages", "hugepage_size", "prefault", "thp", "mergeable"];
    let mut memory = MemoryConfig { size: DEFAULT_MEMORY, thp: true, ..Default::default() };
    for pair in options::pairs(text)? {
        match pair.key {
            "size" => {
                memory.size = pair.size()?;
                if !MEMORY_SIZES.contains(&memory.size) || memory.size % PAGE_SIZE != 0 {
                    let [low, high] = [*MEMORY_SIZES.start(), *MEMORY_SIZES.end()].map(format_size);
                    return Err(pair.invalid(format!("a multiple of 4K from {low} to {high}")));
                }
            }
            "shared" => memory.shared = pair.toggle()?,
            "hugepages" => memory.hugepages = pair.toggle()?,
            "hugepage_size" => match pair.size()? {
                size @ (0x20_0000 | 0x4000_0000) => memory.hugepage_size = Some(size),
                _ => return Err(pair.invalid("2M or 1G")),
            },
            "prefault" => memory.prefault = pair.toggle()?,
            "thp" => memory.thp = pair.toggle()?,
            "mergeable" => memory.mergeable = pair.toggle()?,
            key => return Err(unknown_key(key, &KEYS)),
        }
    }
    if memory.hugepage_size.is_some() && !memory.hugepages {
        return Err(OptionError::new("hugepage_size= needs hugepages=on; add it"));
    }
    Ok(memory)
}

fn parse_disk(text: &str) -> Result<DiskConfig> {
    const KEYS: [&str; 10] = [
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
    let (mut image, mut vhost_user, mut socket, mut slot) =
        (ImageConfig::default(), false, None, None);
    for pair in options::pairs(text)? {
        match pair.key {
            "path" => image.file.path = pair.text()?.into(),
            "readonly" => image.file.readonly = pair.toggle()?,
            "direct" => image.direct = pair.toggle()?,
            "image_type" => image.file.declared_raw = pair.choice(&[("raw", true)])?,
            "serial" if pair.value.len() > SERIAL_SIZE => {
                return Err(pair.invalid(format!(
                    "up to {SERIAL_SIZE} bytes, which is all that a guest gets"
                )));
            }
            "serial" => image.serial = pair.text()?.into(),
            "sector_size" => image.has_small_sectors = pair.choice(&[("512", true)])?,
            "vhost_user" => vhost_user = pair.toggle()?,
            "socket" => socket = Some(pair.text()?.into()),
            "pci_device_id" => slot = Some(flags::slot(&pair)?),
            "id" => drop(pair.text()?),
            key => return Err(unknown_key(key, &KEYS)),
        }
    }
    let source = match (vhost_user, socket, image.file.path.as_os_str().is_empty()) {
        (false, None, false) => DiskSource::Image(image),
        (true, Some(_), true) if image.file.readonly => {
            return Err(OptionError::new(
                "readonly=on cannot bind a vhost-user server; make its export read-only instead",
            ));
        }
        (true, Some(socket), true) => DiskSource::VhostUser(socket),
        _ => return Err(OptionError::new("give either path=, or vhost_user=on and socket=")),
    };
    Ok(DiskConfig { source, slot })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_cloud_hypervisors() {
        let memory = parse_memory("").unwrap();
        assert_eq!((memory.size, memory.shared, memory.thp), (512 << 20, false, true));
        assert_eq!(parse_cpus(""), Ok(1));
    }

    #[test]
    fn mistakes_name_their_fix() {
        for (error, fix) in [
            (parse_cpus("boot=0").unwrap_err(), "from 1 to 255"),
            (parse_cpus("boot=1,max=2").unwrap_err(), "make max= equal boot="),
            (parse_memory("size=512").unwrap_err(), "from 4M"),
            (parse_memory("hugepage=on").unwrap_err(), "did you mean \"hugepages\""),
            (parse_memory("hugepage_size=2M").unwrap_err(), "hugepages=on"),
            (parse_cpus("topology=1:1:1:1").unwrap_err(), "--engine cloud-hypervisor"),
            (parse_disk("vhost_user=on").unwrap_err(), "socket="),
            (parse_disk("path=a,vhost_user=on,socket=b").unwrap_err(), "either"),
        ] {
            assert!(error.to_string().contains(fix), "{error}");
        }
    }
}
