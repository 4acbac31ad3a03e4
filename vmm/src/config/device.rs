//! One `--device`.

use std::path::PathBuf;

use ringfence_policies::options::{self, OptionError};

use super::KeyValues;
use super::key::{Show, Typed};
use crate::host::device::locate;

const KEYS: [&str; 4] = ["path", "iommu", "id", "pci_device_id"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    pub path: PathBuf,
    /// Whether the guest sees an IOMMU in front of the device.
    pub iommu: bool,
    pub slot: Option<u8>,
    /// The device's name in cloud-hypervisor's API.
    pub id: Option<String>,
}

impl DeviceSpec {
    /// A device may be named by its address or its interface, so its path is never relative to a file.
    pub(super) fn parse(typed: Typed) -> anyhow::Result<Self> {
        Ok(Typed { folder: "".as_ref(), is_operators: true, ..typed }
            .key_values("path")?
            .try_into()?)
    }
}

impl TryFrom<KeyValues> for DeviceSpec {
    type Error = OptionError;

    fn try_from(written: KeyValues) -> options::Result<Self> {
        if let Some(segment) = written.get("pci_segment").filter(|pair| pair.value != "0") {
            return Err(segment.invalid("0, the only segment that is protected"));
        }
        let written = written.without(&["pci_segment"]);
        written.refuse_other_keys(&KEYS)?;
        let path = written.read("path", |pair| locate(pair.text()?).map_err(OptionError::new))?;
        let missing = "path= is missing; give one such as path=/sys/bus/pci/devices/0000:03:00.0";
        Ok(Self {
            path: path.ok_or(OptionError::new(missing))?,
            iommu: written.toggle("iommu", true)?,
            slot: written.slot()?,
            id: written.read("id", |pair| pair.text().map(Into::into))?,
        })
    }
}

impl Show for DeviceSpec {
    fn show(&self) -> String {
        let iommu = if self.iommu { "on" } else { "off" };
        let mut text = format!("path={},iommu={iommu}", self.path.display());
        text.extend(self.id.iter().map(|id| format!(",id={id}")));
        text.extend(self.slot.map(|slot| format!(",pci_device_id={slot}")));
        text
    }
}

#[test]
fn mistakes_name_their_fix() {
    for (text, fix) in [
        ("no-such-nic0", "ringfence device list"),
        ("pth=/d", "did you mean \"path\""),
        ("iommu=on", "path= is missing"),
        ("/d,path=/e", "given twice"),
        ("path=/d,pci_device_id=0", "from 1 to 31"),
        ("path=/d,pci_segment=1", "the only segment"),
    ] {
        let typed =
            Typed { key: "devices", word: text.as_ref(), is_operators: true, folder: "".as_ref() };
        let error = DeviceSpec::parse(typed).unwrap_err().to_string();
        assert!(error.contains(fix), "{text}: {error}");
    }
}
