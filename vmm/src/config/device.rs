//! One `--device`.

use std::path::PathBuf;

use ringfence_policies::Policy;
use ringfence_policies::options::{self, OptionError, Pair};

use super::KeyValues;
use super::key::{Show, Typed};
use super::values::on_off;
use crate::host::device::locate;
use crate::host::lease::Taking;
use crate::host::mac::Mac;
use crate::host::virtual_functions::VfSettings;

const KEYS: [&str; 6] = ["path", "pf", "managed", "iommu", "id", "pci_device_id"];
const VF_KEYS: [&str; 5] = ["mac", "vlan", "max_tx_rate", "trust", "spoofchk"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    /// For `pf=`, this is empty until the launch has picked a VF.
    pub path: PathBuf,
    pub taking: Taking,
    /// Whether the guest sees an IOMMU in front of the device.
    pub iommu: bool,
    pub slot: Option<u8>,
    /// The device's name in cloud-hypervisor's API.
    pub id: Option<String>,
}

impl DeviceSpec {
    /// A device may be named by its address or its interface, so its path is never relative to a file.
    pub(super) fn parse(typed: Typed) -> anyhow::Result<Self> {
        Self::from_text(typed.text()?)
    }

    pub fn from_text(text: &str) -> anyhow::Result<Self> {
        Ok(KeyValues::parse(&super::spelling::spelt_out(text, "path", "".as_ref())?)?.try_into()?)
    }

    pub fn check_allowed_under(&self, policy: &Policy) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.iommu || policy.maps_all_ram(),
            "iommu=off hides the IOMMU that {} needs; remove it, or use --policy direct-map",
            policy.name()
        );
        Ok(())
    }

    /// Takes over what the guest knows of the device that it had in this place.
    pub(super) fn succeed(&mut self, earlier: &Self) {
        (self.slot, self.id) = (earlier.slot, earlier.id.clone());
        if let (
            Taking::VirtualFunction { settings, .. },
            Taking::VirtualFunction { settings: old, .. },
        ) = (&mut self.taking, &earlier.taking)
        {
            settings.mac = if settings.mac.is_set() { settings.mac } else { old.mac };
        }
    }

    /// The value of `--device` that names it once the launch has taken it.
    pub fn as_taken(&self) -> String {
        Self { taking: Taking::Nothing, ..self.clone() }.show()
    }

    /// The value that takes it, or for `pf=` any VF with the same settings.
    pub fn as_asked(&self) -> String {
        self.show()
    }

    pub fn is_picked(&self) -> bool {
        !self.path.as_os_str().is_empty()
    }

    /// The device, or until a VF is picked, its physical function.
    pub fn on_host(&self) -> &PathBuf {
        match &self.taking {
            Taking::VirtualFunction { pf, .. } if !self.is_picked() => pf,
            _ => &self.path,
        }
    }
}

/// In Mbit/s, which is also the unit of a bare number, as for `ip link`.
fn rate(pair: &Pair) -> options::Result<u32> {
    let text = pair.value.to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit {
        "" | "m" | "mbit" | "mbit/s" | "mbps" => Some(1.0),
        "g" | "gbit" | "gbit/s" | "gbps" => Some(1000.0),
        _ => None,
    };
    let megabits = factor.zip(number.trim().parse::<f64>().ok()).map(|(factor, it)| factor * it);
    let megabits = megabits.filter(|it| *it == 0.0 || (1.0..=f64::from(u32::MAX)).contains(it));
    megabits.map(|it| it.round() as u32).ok_or(pair.invalid("Mbit/s, or a rate such as 2.5Gbit"))
}

fn vf_settings(written: &KeyValues) -> options::Result<VfSettings> {
    let mac = |pair: &Pair| {
        Mac::parse(pair.value).ok_or(pair.invalid("a unicast address such as 02:00:00:00:00:42"))
    };
    let default = VfSettings::default();
    Ok(VfSettings {
        mac: written.read("mac", mac)?.unwrap_or_default(),
        vlan: written.read("vlan", |pair| pair.number(0..=4094))?.unwrap_or_default(),
        max_tx_rate: written.read("max_tx_rate", rate)?.unwrap_or_default(),
        trust: written.toggle("trust", default.trust)?,
        spoofchk: written.toggle("spoofchk", default.spoofchk)?,
        ..default
    })
}

impl TryFrom<KeyValues> for DeviceSpec {
    type Error = OptionError;

    fn try_from(written: KeyValues) -> options::Result<Self> {
        if let Some(segment) = written.get("pci_segment").filter(|pair| pair.value != "0") {
            return Err(segment.invalid("0, the only segment that is protected"));
        }
        let written = written.without(&["pci_segment"]);
        written.refuse_other_keys(&[&KEYS[..], &VF_KEYS].concat())?;
        let located =
            |key| written.read(key, |pair| locate(pair.text()?).map_err(OptionError::new));
        let refuse = |why: &str| Err(OptionError::new(why));
        let (path, pf) = (located("path")?, located("pf")?);
        let is_managed = written.toggle("managed", pf.is_some())?;
        let (path, taking) = match (path, pf, VF_KEYS.iter().find(|key| written.has(key))) {
            (Some(_), Some(_), _) => {
                return refuse("give path= for one device or pf= for any of its VFs, not both");
            }
            (None, Some(_), _) if !is_managed => {
                return refuse("pf= always binds its VF; remove managed=off");
            }
            (None, Some(pf), _) => {
                (PathBuf::new(), Taking::VirtualFunction { pf, settings: vf_settings(&written)? })
            }
            (_, None, Some(key)) => {
                return refuse(&format!("{key}= is for a virtual function; name its NIC with pf="));
            }
            (Some(path), None, None) => {
                (path, if is_managed { Taking::Managed } else { Taking::Nothing })
            }
            (None, None, None) => {
                return refuse(
                    "path= is missing; give one such as path=/sys/bus/pci/devices/0000:03:00.0",
                );
            }
        };
        Ok(Self {
            path,
            taking,
            iommu: written.toggle("iommu", true)?,
            slot: written.slot()?,
            id: written.read("id", |pair| pair.text().map(Into::into))?,
        })
    }
}

impl Show for DeviceSpec {
    fn show(&self) -> String {
        let path = self.path.display();
        let mut text = match &self.taking {
            Taking::Nothing => format!("path={path}"),
            Taking::Managed => format!("path={path},managed=on"),
            Taking::VirtualFunction { pf, settings } => {
                let VfSettings { mac, vlan, max_tx_rate, trust, spoofchk, .. } = *settings;
                let mac = if mac.is_set() { format!(",mac={mac}") } else { String::new() };
                let (pf, trust, spoofchk) = (pf.display(), on_off(trust), on_off(spoofchk));
                format!(
                    "pf={pf}{mac},vlan={vlan},max_tx_rate={max_tx_rate},trust={trust},spoofchk={spoofchk}"
                )
            }
        };
        text += &format!(",iommu={}", on_off(self.iommu));
        text.extend(self.id.iter().map(|id| format!(",id={id}")));
        text.extend(self.slot.map(|slot| format!(",pci_device_id={slot}")));
        text
    }
}

#[test]
fn a_virtual_function_is_the_same_in_any_spelling() {
    let plain = "pf=/sys/bus/pci/devices/0000:03:00.0,mac=02:00:00:00:00:4a,vlan=7,max_tx_rate=2500,trust=on,spoofchk=on,iommu=on";
    for text in
        [plain, "PF = 3:0.0, Mac=02-00-00-00-00-4A, VLAN=7, Max-Tx-Rate=2.5 Gbit/s, Trust=True"]
    {
        assert_eq!(DeviceSpec::from_text(text).unwrap().show(), plain);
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
        ("/d,pf=/e", "not both"),
        ("/d,vlan=7", "name its NIC with pf="),
        ("pf=/d,vlan=4095", "from 0 to 4094"),
        ("pf=/d,mac=01:00:5e:00:00:01", "a unicast address"),
        ("pf=/d,max_tx_rate=0.1", "Mbit/s"),
        ("pf=/d,max_tx_rate=5MB", "Mbit/s"),
    ] {
        let error = DeviceSpec::from_text(text).unwrap_err().to_string();
        assert!(error.contains(fix), "{text}: {error}");
    }
}
