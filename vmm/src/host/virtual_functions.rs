//! A NIC with SR-IOV: making its virtual functions (VFs), and the settings that it keeps for each.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, bail, ensure};
use netlink_packet_route::link::{
    LinkAttribute, LinkVfInfo, VfInfo, VfInfoMac, VfInfoRate, VfInfoSpoofCheck, VfInfoTrust,
    VfInfoVlan,
};
use ringfence_backend::vfio::link_name;
use serde::{Deserialize, Serialize};

use super::device::Device;
use super::mac::Mac;
use super::netlink::Netlink;

/// The number cannot grow while a VF is in use. But a NIC shares its queues among all that it has.
const MOST_MADE: u32 = 32;
const DRIVER_PATIENCE: Duration = Duration::from_secs(15);
const GLANCE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct VfSettings {
    pub mac: Mac,
    /// 0 leaves the VF's packets untagged.
    pub vlan: u32,
    /// The priority in the VLAN's tag.
    pub qos: u32,
    /// Both are in Mbit/s, and 0 sets no limit.
    pub min_tx_rate: u32,
    pub max_tx_rate: u32,
    pub trust: bool,
    pub spoofchk: bool,
}

impl Default for VfSettings {
    fn default() -> Self {
        let (mac, vlan, qos, min_tx_rate, max_tx_rate) = Default::default();
        Self { mac, vlan, qos, min_tx_rate, max_tx_rate, trust: false, spoofchk: true }
    }
}

impl VfSettings {
    /// Returns the VF's number too.
    fn read(LinkVfInfo(attributes): LinkVfInfo) -> (u32, Self) {
        let (mut number, mut it) = (0, Self::default());
        for attribute in attributes {
            match attribute {
                VfInfo::Mac(VfInfoMac { vf_id, mac: [a, b, c, d, e, f, ..], .. }) => {
                    (number, it.mac) = (vf_id, Mac([a, b, c, d, e, f]));
                }
                VfInfo::Vlan(vlan) => (it.vlan, it.qos) = (vlan.vlan_id, vlan.qos),
                VfInfo::Rate(rate) => {
                    (it.min_tx_rate, it.max_tx_rate) = (rate.min_tx_rate, rate.max_tx_rate);
                }
                VfInfo::Trust(trust) => it.trust = trust.enabled,
                VfInfo::SpoofCheck(check) => it.spoofchk = check.enabled,
                _ => {}
            }
        }
        (number, it)
    }

    /// Each setting, with the key that an operator knows it by.
    fn attributes(&self, vf: u32) -> [(&'static str, VfInfo); 5] {
        [
            ("mac", VfInfo::Mac(VfInfoMac::new(vf, &self.mac.0))),
            ("vlan", VfInfo::Vlan(VfInfoVlan::new(vf, self.vlan, self.qos))),
            ("max_tx_rate", VfInfo::Rate(VfInfoRate::new(vf, self.min_tx_rate, self.max_tx_rate))),
            ("trust", VfInfo::Trust(VfInfoTrust::new(vf, self.trust))),
            ("spoofchk", VfInfo::SpoofCheck(VfInfoSpoofCheck::new(vf, self.spoofchk))),
        ]
    }
}

/// A physical function (PF) on its own driver, which alone can make VFs and change their settings.
pub struct PhysicalFunction {
    pub device: Device,
    pub interface: String,
    index: u32,
    netlink: Netlink,
}

impl PhysicalFunction {
    pub fn new(device: Device) -> anyhow::Result<Self> {
        let address = &device.address;
        ensure!(
            device.number("sriov_totalvfs").is_some_and(|most| most > 0),
            "{address} offers no virtual functions; enable SR-IOV in its firmware, or assign all of it with path="
        );
        ensure!(
            !device.is_on_vfio(),
            "{address} needs its own driver to make virtual functions; run `ringfence device release {address}`"
        );
        // In switchdev mode, the VFs' representors are the NIC's interfaces too.
        let is_port = |name: &&String| {
            let port =
                fs::read_to_string(device.path().join("net").join(name).join("phys_port_name"));
            !port.is_ok_and(|port| port.contains("vf") || port.contains("sf"))
        };
        let interface = device.interfaces.iter().find(is_port).cloned().with_context(|| {
            format!("{address} has no interface in this network namespace; load its driver")
        })?;
        let index = nix::net::if_::if_nametoindex(&*interface)?;
        Ok(Self { device, interface, index, netlink: Netlink::open()? })
    }

    /// The VFs that exist, in the order of their numbers.
    pub fn functions(&self) -> Vec<Device> {
        let at =
            |number| Device::at(&link_name(self.device.path().join(format!("virtfn{number}")))?);
        (0..).map_while(at).collect()
    }

    /// Brings the interface up, without which no VF has a link, and makes VFs if there are none.
    pub fn prepare(&self) -> anyhow::Result<()> {
        let name = &self.interface;
        self.netlink.set_up(self.index).with_context(|| format!("cannot bring {name} up"))?;
        if self.device.number("sriov_numvfs") != Some(0) {
            return Ok(());
        }
        self.make_functions().with_context(|| {
            format!("cannot make virtual functions on {name} (the kernel's log may say why)")
        })
    }

    fn make_functions(&self) -> io::Result<()> {
        let [count_file, probe_file] =
            ["sriov_numvfs", "sriov_drivers_autoprobe"].map(|name| self.device.path().join(name));
        // The host's own driver would take long to start each VF, and its network would configure them.
        let probes = fs::read(&probe_file)?;
        fs::write(&probe_file, "0")?;
        let mut count = self.device.number("sriov_totalvfs").unwrap_or(1).min(MOST_MADE);
        let made = loop {
            match fs::write(&count_file, count.to_string()) {
                // The host may lack the bus numbers, or the NIC the queues, for so many.
                Err(_) if count > 1 => count /= 2,
                result => break result,
            }
        };
        made.and(fs::write(&probe_file, probes))
    }

    /// By the VFs' numbers.
    pub fn settings(&self) -> anyhow::Result<BTreeMap<u32, VfSettings>> {
        let attributes = self.netlink.attributes(self.index);
        let attributes = attributes
            .with_context(|| format!("cannot read the virtual functions of {}", self.interface))?;
        let lists = attributes.into_iter().filter_map(|attribute| match attribute {
            LinkAttribute::VfInfoList(list) => Some(list),
            _ => None,
        });
        Ok(lists.flatten().map(VfSettings::read).collect())
    }

    fn interface_file(&self, name: &str) -> String {
        let path = self.device.path().join("net").join(&self.interface).join(name);
        fs::read_to_string(path).unwrap_or_default().trim().into()
    }

    /// An address that is always the same for this NIC and this purpose.
    pub fn mac_for(&self, purpose: &str) -> Mac {
        // A bond gives all its NICs one address, but each keeps the one that it was made with.
        let permanent =
            self.netlink.attributes(self.index).into_iter().flatten().find_map(|it| match it {
                LinkAttribute::PermAddress(bytes) => Some(Mac(bytes.try_into().ok()?).to_string()),
                _ => None,
            });
        Mac::derived_from(&format!(
            "{} {purpose}",
            permanent.unwrap_or(self.interface_file("address"))
        ))
    }

    fn set(&self, setting: VfInfo) -> io::Result<()> {
        let (start, attribute) =
            (Instant::now(), LinkAttribute::VfInfoList(vec![LinkVfInfo(vec![setting])]));
        // Some drivers refuse while the VF resets, which a change of its driver makes it do.
        let is_resetting =
            |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EBUSY));
        loop {
            match self.netlink.set(self.index, attribute.clone()) {
                Err(error) if is_resetting(&error) && start.elapsed() < DRIVER_PATIENCE => {
                    thread::sleep(GLANCE)
                }
                result => return result,
            }
        }
    }

    /// Drivers compare a rate with the link's speed, which is unknown just after the interface has come up.
    fn await_link(&self) {
        let start = Instant::now();
        while self.interface_file("carrier") != "1" && start.elapsed() < DRIVER_PATIENCE {
            thread::sleep(GLANCE);
        }
    }

    /// Sets only what differs, because many drivers lack one of the settings.
    pub fn apply(&self, vf: u32, wanted: &VfSettings) -> anyhow::Result<()> {
        let Some(now) = self.settings()?.remove(&vf) else {
            bail!("the driver of {} has no settings for its virtual functions", self.interface)
        };
        if wanted.max_tx_rate != 0 {
            self.await_link();
        }
        let change = |((key, new), (_, old))| {
            let mut result = if new == old { Ok(()) } else { self.set(new) };
            // Some drivers cannot take an address away. One that no tenant has is as good.
            if result.is_err() && key == "mac" && !wanted.mac.is_set() {
                result =
                    self.set(VfInfo::Mac(VfInfoMac::new(vf, &self.mac_for(&vf.to_string()).0)));
            }
            result.with_context(|| {
                format!(
                    "{} refuses this {key}= for its VF {vf} (the kernel's log may say why)",
                    self.interface
                )
            })
        };
        // One refusal must not leave a VF with the trust of its last tenant.
        wanted
            .attributes(vf)
            .into_iter()
            .zip(now.attributes(vf))
            .map(change)
            .fold(Ok(()), Result::and)
    }
}
