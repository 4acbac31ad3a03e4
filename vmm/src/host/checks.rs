//! What a host needs to run tenants, as the calling user.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use ringfence_backend::vfio::{IOMMUFD_FILE, Obstacle, Resets, interrupts_are_remapped};
use ringfence_policies::options::format_size;
use serde::Serialize;

use super::device::{Device, names_in};
use super::faults;
use crate::rlimits;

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
    let Some(file) = device.group_file() else {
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
        Err(error) if error.kind() == ErrorKind::ResourceBusy => good("a tenant has it"),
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
        (None, 0) if allow_unresettable => bad(
            Verdict::Warning,
            "none, which host.toml allows",
            "give it only to tenants that trust each other",
        ),
        (None, 0) => bad(
            Verdict::Failed,
            found,
            "set allow_unresettable = true in host.toml if its tenants trust each other",
        ),
        (Some("pm"), 0) => bad(
            Verdict::Warning,
            "pm, after which some devices keep their state",
            "put it in a slot of its own, whose bus can be reset",
        ),
        _ => good(found),
    }
}

pub fn run(devices: &[Device], allow_unresettable: bool) -> Vec<Check> {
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
    ];
    let of_devices = devices.iter().flat_map(|it| {
        [
            (it.address.clone(), group(it)),
            (format!("reset of {}", it.address), reset(it, allow_unresettable)),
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
