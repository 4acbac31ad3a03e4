//! Resetting devices, so that a tenant finds nothing of the last one in them.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use super::ioctl::ioctl;
use super::{AssignError, AssignedDevice, link_name};

const PCI_HOT_RESET: u32 = 13;

/// The ways in which a device can be reset, as sysfs has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resets {
    /// What the kernel tries first when the device is opened, such as `flr` or `pm`.
    pub own: Option<String>,
    /// Every device that a reset of its bus reaches. Empty if that bus has no reset.
    pub bus: Vec<String>,
}

fn is_pci(path: &Path) -> bool {
    link_name(path.join("subsystem")).as_deref() == Some("pci")
}

fn devices_below(bridge: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(bridge).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let devices = folders.map(|entry| entry.path()).filter(|path| is_pci(path));
    devices.flat_map(|path| devices_below(&path).into_iter().chain([path])).collect()
}

impl Resets {
    pub fn of(device: &Path) -> Self {
        let device = device.canonicalize().unwrap_or(device.into());
        let bridge = device.parent().filter(|it| is_pci(it) && !device.join("physfn").exists());
        let below = bridge.map(devices_below).unwrap_or_default();
        let mut bus: Vec<_> =
            below.iter().filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect();
        bus.sort();
        // A first function that was found before its siblings lists `bus`, and cannot use it.
        let works = |method: &&str| *method != "bus" || bus.len() == 1;
        let own = match fs::read_to_string(device.join("reset_method")) {
            Ok(methods) => methods.split_whitespace().find(works).map(String::from),
            // Before Linux 5.15, the kernel does not say which.
            Err(_) => device.join("reset").exists().then(|| "unnamed".into()),
        };
        Self { own, bus }
    }

    /// A power cycle through D3 need not clear anything, and on some NICs does not.
    pub fn own_is_weak(&self) -> bool {
        matches!(self.own.as_deref(), None | Some("pm" | "unnamed"))
    }

    pub fn prefers_bus(&self) -> bool {
        self.own_is_weak() && !self.bus.is_empty()
    }
}

impl fmt::Display for Resets {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let own = self.own.as_deref().unwrap_or("none");
        match &self.bus[..] {
            [_] if self.prefers_bus() => out.write_str("bus"),
            all if self.prefers_bus() => write!(out, "{own}, or bus with {}", all.join(" and ")),
            _ => out.write_str(own),
        }
    }
}

/// The kernel refuses unless the groups cover the whole bus. Under iommufd it wants none.
fn reset_bus(devices: &[&AssignedDevice]) -> io::Result<()> {
    let groups =
        BTreeSet::from_iter(devices.iter().filter_map(|it| Some(it.group.as_ref()?.as_raw_fd())));
    let mut request = vec![4 * (3 + groups.len() as u32), 0, groups.len() as u32];
    request.extend(groups.iter().map(|group| *group as u32));
    // SAFETY: the words are a `vfio_pci_hot_reset`: its size, no flags, a count, and the groups.
    unsafe { ioctl(&*devices[0].device.file, PCI_HOT_RESET, &mut request[..]) }
}

/// Gives each of these newly opened devices the best reset that reaches no others.
pub fn reset_all(devices: &[&AssignedDevice], allow_unresettable: bool) -> Result<(), AssignError> {
    let mut reset_by_bus = Vec::new();
    for device in devices {
        let (address, resets) = (&device.host().address, Resets::of(&device.host().path));
        let refused = |error: io::Error| AssignError::Vfio(address.clone(), error.to_string());
        let ours = |name: &String| devices.iter().copied().find(|it| it.host().address == *name);
        let whole_bus = resets.bus.iter().map(ours).collect::<Option<Vec<_>>>();
        if let Some(on_bus) =
            whole_bus.filter(|_| resets.prefers_bus() && !reset_by_bus.contains(address))
        {
            match reset_bus(&on_bus) {
                Ok(()) => reset_by_bus.extend(resets.bus.clone()),
                // The bus has no reset after all, or its groups are on both of the kernel's interfaces.
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::ENODEV | libc::EINVAL | libc::ENOTTY)
                    ) =>
                {
                    log::info!("the bus of {address} cannot be reset: {error}");
                }
                Err(error) => return Err(refused(error)),
            }
        }
        let has_own = device.device.can_reset && resets.own.as_deref() != Some("pm");
        if !(reset_by_bus.contains(address) || allow_unresettable || has_own) {
            let mut others = resets.bus;
            others.retain(|name| ours(name).is_none());
            return Err(AssignError::NoReset { address: address.clone(), others });
        }
    }
    Ok(())
}
