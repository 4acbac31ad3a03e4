//! What a host needs to run tenants, as the calling user.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use ringfence_backend::pci::registers::{EXTENDED, has_ats_enabled};
use ringfence_backend::vfio::{IOMMUFD_FILE, Obstacle, Resets, interrupts_are_remapped};
use ringfence_policies::options::format_size;
use serde::Serialize;

use ringfence_backend::vfio::Allowed;

use super::device::{Device, names_in};
use super::{faults, stale_data};
use crate::process::rlimits;

/// What the default policy's pools may come to, with room for rings.
const ENOUGH_MEMLOCK: u64 = 256 << 20;
const ENOUGH_MAPPINGS: u64 = 65_535;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Ok,
    /// Tenants run, with less.
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    pub check: String,
    pub verdict: Verdict,
    pub found: String,
    pub fix: Option<String>,
}

/// What was found, and if that is not enough, how bad it is and the fix.
type Finding = (String, Option<(Verdict, String)>);

fn good(found: impl Into<String>) -> Finding {
    (found.into(), None)
}

fn bad(verdict: Verdict, found: impl Into<String>, fix: impl Into<String>) -> Finding {
    (found.into(), Some((verdict, fix.into())))
}

fn open(path: impl AsRef<Path>) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

fn access(path: &str, if_missing: &str) -> Finding {
    match open(path) {
        Ok(_) => good(format!("{path} opens")),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => bad(
            Verdict::Failed,
            format!("{path}: {error}"),
            "add this user to the kvm group, and log in again",
        ),
        Err(error) => bad(Verdict::Failed, format!("{path}: {error}"), if_missing),
    }
}

fn iommu() -> Finding {
    match names_in("/sys/kernel/iommu_groups").len() {
        0 => bad(
            Verdict::Failed,
            "there are no IOMMU groups",
            "enable VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on",
        ),
        groups => good(format!("{groups} groups")),
    }
}

fn interrupt_remapping() -> Finding {
    match interrupts_are_remapped() {
        true => good("on"),
        false => {
            bad(Verdict::Failed, "off", "enable it in the firmware, and boot without intremap=off")
        }
    }
}

/// Either of the kernel's interfaces will do.
fn vfio() -> Finding {
    match open(IOMMUFD_FILE) {
        Ok(_) => good(format!("{IOMMUFD_FILE} opens")),
        Err(_) => access("/dev/vfio/vfio", "modprobe vfio-pci"),
    }
}

fn memlock() -> Finding {
    match rlimits::memlock() {
        None => good("unlimited"),
        Some(bytes) if bytes >= ENOUGH_MEMLOCK => good(format_size(bytes)),
        Some(bytes) => bad(
            if bytes < 16 << 20 { Verdict::Failed } else { Verdict::Warning },
            format_size(bytes),
            format!(
                "raise it to {} or more, with `ulimit -l` or systemd's LimitMEMLOCK=",
                format_size(ENOUGH_MEMLOCK)
            ),
        ),
    }
}

fn mapping_limit() -> Finding {
    const PARAMETER: &str = "/sys/module/vfio_iommu_type1/parameters/dma_entry_limit";
    match fs::read_to_string(PARAMETER).ok().and_then(|text| text.trim().parse::<u64>().ok()) {
        Some(limit) if limit >= ENOUGH_MAPPINGS => good(limit.to_string()),
        Some(limit) => {
            bad(Verdict::Warning, limit.to_string(), format!("echo {ENOUGH_MAPPINGS} >{PARAMETER}"))
        }
        None if open(IOMMUFD_FILE).is_ok() => good("iommufd has none"),
        None => bad(Verdict::Failed, "vfio_iommu_type1 is not loaded", "modprobe vfio_iommu_type1"),
    }
}

fn fault_reports() -> Finding {
    match faults::can_be_heard() {
        true => good("they can be read"),
        false => bad(
            Verdict::Warning,
            "they cannot be read, so their number is unknown",
            "systemctl enable --now ringfence-faults",
        ),
    }
}

fn group(device: &Device) -> Finding {
    let (address, mates) = (&device.address, device.groupmates());
    let Some(file) = device.vfio_files().first().cloned().or(device.group_file()) else {
        return bad(Verdict::Failed, "it is behind no IOMMU", "see the check of the IOMMU");
    };
    if let Some(obstacle) = Obstacle::of(&device.path()) {
        return bad(Verdict::Failed, obstacle.to_string(), obstacle.fix());
    }
    let elsewhere = std::iter::once(device).chain(&mates).filter(|it| !it.is_on_vfio());
    let elsewhere: Vec<_> = elsewhere.map(|it| &*it.address).collect();
    let others: Vec<_> = mates.iter().map(|it| &*it.address).collect();
    match open(&file) {
        _ if !elsewhere.is_empty() => bad(
            Verdict::Failed,
            format!("of its group, {} is not on vfio-pci", elsewhere.join(" and ")),
            format!("ringfence device bind {}", elsewhere.join(" ")),
        ),
        _ if device.is_in_use() => good("a tenant has it"),
        Err(error) => bad(
            Verdict::Failed,
            format!("{}: {error}", file.display()),
            format!("ringfence device bind --owner USER {address}"),
        ),
        Ok(_) if others.is_empty() => good("it is alone in its group"),
        Ok(_) => good(format!("its tenant must have {} too", others.join(" and "))),
    }
}

fn reset(device: &Device, allow_unresettable: bool) -> Finding {
    let resets = Resets::of(&device.path());
    let found = resets.to_string();
    match (resets.own.as_deref(), resets.bus.len()) {
        (_, 2..) if resets.prefers_bus() => bad(
            Verdict::Warning,
            found,
            "give its whole bus to one tenant, so that the bus can be reset",
        ),
        (None | Some("pm"), 0) if allow_unresettable => bad(
            Verdict::Warning,
            format!("{found}, which host.toml allows"),
            "give it only to tenants that trust each other",
        ),
        (None | Some("pm"), 0) => bad(
            Verdict::Failed,
            format!("{found}, so it may keep a tenant's data"),
            "put it in a slot whose bus can be reset, or set allow_unresettable = true in host.toml if its tenants trust each other",
        ),
        _ => good(found),
    }
}

fn ats(device: &Device, is_allowed: bool) -> Finding {
    let path = device.path().join("config");
    let config = fs::read(&path).unwrap_or_default();
    let word = |offset: u16| {
        let bytes = config.get(offset.into()..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u32::from_le_bytes(*bytes))
    };
    let has_extended_space = path.metadata().is_ok_and(|file| file.len() > EXTENDED.into());
    match (has_ats_enabled(word), is_allowed) {
        (true, true) => bad(Verdict::Warning, "on, which host.toml allows", "boot with pci=noats"),
        (true, false) => bad(
            Verdict::Failed,
            "on, so the device can pass the IOMMU",
            "boot with pci=noats, or set allow_ats = true in host.toml if you trust the device",
        ),
        _ if has_extended_space && config.len() <= EXTENDED.into() => {
            bad(Verdict::Warning, "only root can see it", "run this check as root")
        }
        _ => good("off"),
    }
}

/// This finding is no failure, because the embedded engine works.
fn mmio_stale_data(is_allowed: bool) -> Finding {
    match (stale_data::is_unmitigated(), is_allowed) {
        (false, _) => good("no engine weakens the kernel's mitigation"),
        (true, true) => bad(
            Verdict::Warning,
            format!("{}, which host.toml allows", stale_data::FINDING),
            "use the embedded engine or a newer kernel",
        ),
        (true, false) => bad(
            Verdict::Warning,
            format!("{}, so cloud-hypervisor and `serve` get none", stale_data::FINDING),
            stale_data::FIX,
        ),
    }
}

pub fn run(devices: &[Device], allowed: Allowed) -> Vec<Check> {
    let general = [
        (
            "KVM",
            access(
                "/dev/kvm",
                "enable virtualization in the firmware, and load kvm_intel or kvm_amd",
            ),
        ),
        ("IOMMU", iommu()),
        ("interrupt remapping", interrupt_remapping()),
        ("VFIO", vfio()),
        ("memlock limit", memlock()),
        ("mapping limit", mapping_limit()),
        ("fault reports", fault_reports()),
        ("MMIO Stale Data", mmio_stale_data(allowed.mmio_stale_data)),
    ];
    let of_devices = devices.iter().flat_map(|it| {
        [
            (it.address.clone(), group(it)),
            (format!("reset of {}", it.address), reset(it, allowed.unresettable)),
            (format!("ATS of {}", it.address), ats(it, allowed.ats)),
        ]
    });
    let findings =
        general.into_iter().map(|(name, finding)| (name.into(), finding)).chain(of_devices);
    let check = |(check, (found, problem)): (String, Finding)| {
        let (verdict, fix) =
            problem.map_or((Verdict::Ok, None), |(verdict, fix)| (verdict, Some(fix)));
        Check { check, verdict, found, fix }
    };
    findings.map(check).collect()
}
