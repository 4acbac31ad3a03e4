//! The host's PCI devices, and the names that people give them.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ringfence_backend::vfio::{Resets, device_file, is_bridge, is_vfio_driver, link_name};
use serde::{Deserialize, Serialize};

use super::numa;

pub const DEVICES: &str = "/sys/bus/pci/devices";
pub const VFIO: &str = "vfio-pci";
/// What `ringfence device bind` has taken from a driver, in a file for each address.
pub const RECORDS: &str = "/run/ringfence-devices";

/// How a device was before it was bound.
#[derive(Default, Deserialize, Serialize)]
pub struct Record {
    pub driver: Option<String>,
    pub interfaces: Vec<String>,
}

#[derive(Serialize)]
pub struct Device {
    pub address: String,
    /// The device's PCI ids.
    pub model: String,
    pub driver: Option<String>,
    /// On vfio-pci, those that it had.
    pub interfaces: Vec<String>,
    pub group: Option<u32>,
    pub is_network: bool,
    pub is_virtual_function: bool,
    /// The address of a virtual function's physical function, and its own number there.
    pub pf: Option<String>,
    pub vf: Option<u32>,
    pub numa_node: Option<u32>,
    pub profile: Option<&'static str>,
    /// What clears it between tenants, in words.
    pub reset: String,
}

pub fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// `03:00.0` and `0000:03:00.0`, in either case, as sysfs spells it.
pub(super) fn pci_address(text: &str) -> Option<String> {
    let (rest, function) = text.rsplit_once('.')?;
    let hex = |part: &str| u32::from_str_radix(part, 16).ok().filter(|_| !part.starts_with('+'));
    let (segment, bus, slot) = match rest.split(':').map(hex).collect::<Option<Vec<_>>>()?[..] {
        [bus, slot] => (0, bus, slot),
        [segment, bus, slot] => (segment, bus, slot),
        _ => return None,
    };
    Some(format!("{segment:04x}:{bus:02x}:{slot:02x}.{:x}", hex(function)?))
}

/// Of one that [`pci_address`] has spelt.
fn can_exist(address: &str) -> bool {
    let parts =
        address.rsplit(['.', ':']).map(|part| u32::from_str_radix(part, 16).unwrap_or(u32::MAX));
    parts.zip([7, 0x1f, 0xff]).all(|(part, most)| part <= most)
}

/// The sysfs path for a path, a PCI address, or the name that an interface has or had.
pub fn locate(text: &str) -> Result<PathBuf, String> {
    let last_part = text.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    if pci_address(last_part).is_some_and(|address| !can_exist(&address)) {
        return Err(format!(
            "{last_part:?} is no PCI address: the last is ff:1f.7; `ringfence device list` shows them"
        ));
    }
    if text.contains('/') {
        return Ok(text.into());
    }
    let by_interface =
        || Device::all().into_iter().find(|it| it.interfaces.iter().any(|name| name == text));
    let address = pci_address(text).or_else(|| by_interface().map(|device| device.address));
    address.map(|address| Path::new(DEVICES).join(address)).ok_or_else(|| {
        format!("{text:?} is neither a PCI address nor a PCI device's interface; `ringfence device list` shows them")
    })
}

impl Device {
    pub fn all() -> Vec<Self> {
        names_in(DEVICES).iter().filter_map(|address| Self::at(address)).collect()
    }

    pub fn find(text: &str) -> anyhow::Result<Self> {
        let path = locate(text).map_err(anyhow::Error::msg)?;
        let device =
            path.canonicalize().ok().and_then(|path| Self::at(path.file_name()?.to_str()?));
        device.ok_or_else(|| {
            anyhow::anyhow!("there is no PCI device {text}; `ringfence device list` shows them")
        })
    }

    pub fn at(address: &str) -> Option<Self> {
        let path = Path::new(DEVICES).join(address);
        let number = |name| {
            u32::from_str_radix(fs::read_to_string(path.join(name)).ok()?.trim().get(2..)?, 16).ok()
        };
        let (vendor, model, class) =
            (number("vendor")? as u16, number("device")? as u16, number("class")?);
        let mut device = Self {
            address: address.into(),
            model: format!("{vendor:04x}:{model:04x}"),
            driver: link_name(path.join("driver")),
            interfaces: Vec::new(),
            group: link_name(path.join("iommu_group")).and_then(|name| name.parse().ok()),
            is_network: class >> 16 == 2,
            is_virtual_function: path.join("physfn").exists(),
            pf: link_name(path.join("physfn")),
            vf: (0..)
                .map_while(|number| link_name(path.join(format!("physfn/virtfn{number}"))))
                .position(|other| other == address)
                .map(|number| number as u32),
            numa_node: numa::node_of(&path),
            profile: ringfence_policies::nic::Profile::find(vendor, model).map(|it| it.name),
            reset: Resets::of(&path).to_string(),
        };
        device.interfaces = match device.is_on_vfio() {
            true => device.record().unwrap_or_default().interfaces,
            false => device.net_folders().flat_map(names_in).collect(),
        };
        Some(device)
    }

    pub fn path(&self) -> PathBuf {
        Path::new(DEVICES).join(&self.address)
    }

    /// Reads one of the device's files in sysfs.
    pub fn number(&self, file: &str) -> Option<u32> {
        fs::read_to_string(self.path().join(file)).ok()?.trim().parse().ok()
    }

    pub fn net_folders(&self) -> impl Iterator<Item = PathBuf> {
        // A virtio NIC's is one level down.
        let below = names_in(self.path()).into_iter().filter(|name| name.starts_with("virtio"));
        below.map(|name| self.path().join(name)).chain([self.path()]).map(|it| it.join("net"))
    }

    /// The address of its first interface, while the host's driver has it.
    pub fn own_mac(&self) -> Option<String> {
        let read = |folder: PathBuf| {
            fs::read_to_string(folder.join(self.interfaces.first()?).join("address")).ok()
        };
        self.net_folders().find_map(read).map(|text| text.trim().into())
    }

    pub fn is_on_vfio(&self) -> bool {
        self.driver.as_deref().is_some_and(is_vfio_driver)
    }

    pub fn record_path(&self) -> PathBuf {
        Path::new(RECORDS).join(&self.address)
    }

    pub fn record(&self) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.record_path()).ok()?).ok()
    }

    pub fn group_file(&self) -> Option<PathBuf> {
        self.group.map(|group| format!("/dev/vfio/{group}").into())
    }

    /// That of its group and its own, as far as the kernel has them.
    pub fn vfio_files(&self) -> Vec<PathBuf> {
        let files = self.group_file().into_iter().chain(device_file(&self.path()));
        files.filter(|file| file.exists()).collect()
    }

    /// The others in its group, apart from bridges.
    pub fn groupmates(&self) -> Vec<Self> {
        let members = names_in(self.path().join("iommu_group/devices")).into_iter();
        let others = members.filter(|it| *it != self.address).filter_map(|it| Self::at(&it));
        others.filter(|device| !is_bridge(&device.path())).collect()
    }

    pub fn is_in_use(&self) -> bool {
        match self.group_file().filter(|_| self.is_on_vfio()).map(fs::File::open) {
            // A kernel may have no files for groups. vfio-pci enables a device only while it is open.
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => {
                self.number("enable").is_some_and(|users| users > 0)
            }
            Some(Err(error)) => error.kind() == ErrorKind::ResourceBusy,
            _ => false,
        }
    }
}

/// The refusal of a device that this tenant has.
pub fn in_use_by(address: &str, tenant: &str) -> String {
    format!("{address} is in use by the tenant {tenant}; stop that tenant or choose another device")
}

#[test]
fn an_address_is_read_as_people_write_it() {
    for text in ["03:0a.1", "3:A.1", "0000:03:0A.1"] {
        assert_eq!(locate(text).unwrap(), Path::new("/sys/bus/pci/devices/0000:03:0a.1"));
    }
    for text in ["", "03:00", "eth0.5", "1:2:3:4.0", "03:00.x"] {
        assert!(pci_address(text).is_none(), "{text}");
    }
    for text in ["03:00.8", "03:20.0", "100:00.0", "/sys/bus/pci/devices/0000:03:00.8/"] {
        assert!(locate(text).is_err(), "{text}");
    }
}
