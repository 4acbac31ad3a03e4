//! `ringfence device`.

use std::collections::BTreeMap;

use anyhow::Context;
use clap::{Args, Subcommand};
use serde::Serialize;

use super::output::{Output, heading, table};
use super::plugging;
use crate::api::Holders;
use crate::host::device::Device;
use crate::host::mac::Mac;
use crate::host::virtual_functions::PhysicalFunction;
use crate::host::{handover, lease};
use crate::process::outcome::Ending;

/// List the host's NICs, move them to vfio-pci and back, and hot-plug them
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence device bind enp3s0f1")]
pub struct DeviceCommand {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the NICs, and whatever else is on vfio-pci
    #[command(after_help = "Example:\n  ringfence device list --json")]
    List,
    /// Take devices from their drivers, for tenants. If one fails, all go back
    #[command(after_help = "Example:\n  ringfence device bind --owner alice enp3s0f1 03:10.0")]
    Bind {
        /// PCI addresses or interface names
        #[arg(required = true)]
        devices: Vec<String>,
        /// The user who may assign them
        #[arg(long, value_parser = user_id)]
        owner: Option<u32>,
        /// Even if the host or a container uses one, or it is no NIC
        #[arg(long)]
        force: bool,
    },
    /// Give devices back to their drivers
    #[command(after_help = "Example:\n  ringfence device release enp3s0f1")]
    Release {
        /// PCI addresses, or the names that their interfaces had
        #[arg(required = true)]
        devices: Vec<String>,
    },
    Add(plugging::Add),
    Remove(plugging::Remove),
    /// Give back what pf= and managed=on took for tenants that have ended
    ///
    /// That happens by itself, unless all of a tenant's processes were killed at once.
    #[command(after_help = "Example:\n  ringfence device tidy")]
    Tidy {
        /// Wait in the background for the end of this device's lease
        #[arg(long, hide = true)]
        after: Option<String>,
    },
}

/// A device, with what its PF and the tenants say of it.
#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    device: Device,
    mac: Option<String>,
    tenant: Option<String>,
}

fn describe(devices: &[Device]) -> Vec<Listed> {
    let now = Vec::from_iter(devices.iter().filter_map(|device| Device::at(&device.address)));
    let holders =
        if now.iter().any(Device::is_on_vfio) { Holders::ask() } else { Holders::default() };
    let settings_of = |pf: &String| PhysicalFunction::new(Device::at(pf)?).ok()?.settings().ok();
    let mut settings = BTreeMap::new();
    let listed = now.into_iter().map(|device| {
        let of_pf = device
            .pf
            .clone()
            .and_then(|pf| settings.entry(pf).or_insert_with_key(settings_of).as_ref());
        let set =
            of_pf.zip(device.vf).and_then(|(all, vf)| Some(all.get(&vf)?.mac)).filter(Mac::is_set);
        let mac = set.map(|mac| mac.to_string()).or_else(|| device.own_mac());
        Listed { mac, tenant: holders.get(&device.address).cloned(), device }
    });
    listed.collect()
}

fn user_id(name: &str) -> Result<u32, String> {
    let named = || nix::unistd::User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
    name.parse().ok().or_else(named).ok_or("there is no such user".into())
}

fn row(Listed { device, mac, tenant }: &Listed) -> Vec<String> {
    let or_dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("-".into());
    let mates: Vec<_> = device.groupmates().into_iter().map(|mate| mate.address).collect();
    let notes = [
        (tenant.is_none() && device.is_in_use()).then(|| "in use".into()),
        (!mates.is_empty()).then(|| format!("shares its group with {}", mates.join(" and "))),
    ];
    vec![
        device.address.clone(),
        device.model.clone(),
        or_dash(Some(device.interfaces.join(","))),
        or_dash(device.driver.clone()),
        or_dash(device.pf.as_ref().map(|pf| {
            Device::at(pf).and_then(|it| it.interfaces.into_iter().next()).unwrap_or(pf.clone())
        })),
        or_dash(device.vf.map(|number| number.to_string())),
        or_dash(mac.clone()),
        or_dash(device.numa_node.map(|node| node.to_string())),
        or_dash(tenant.clone()),
        or_dash(device.group.map(|group| group.to_string())),
        or_dash(device.profile.map(String::from)),
        device.reset.clone(),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]
}

fn bind(devices: &[Device], owner: Option<u32>, force: bool) -> anyhow::Result<()> {
    devices.iter().try_for_each(|device| handover::check_bind(device, force))?;
    let give = |device: &Device| {
        device.vfio_files().into_iter().filter(|_| owner.is_some()).try_for_each(|file| {
            std::os::unix::fs::chown(&file, owner, None)
                .with_context(|| format!("cannot give {} away", file.display()))
        })
    };
    let result = devices
        .iter()
        .try_for_each(handover::bind)
        .and_then(|()| devices.iter().try_for_each(give));
    if result.is_err() {
        let moved = devices.iter().filter(|device| !device.is_on_vfio());
        for device in moved.filter_map(|device| Device::at(&device.address)) {
            handover::release(&device).unwrap_or_else(|error| log::warn!("{error:#}"));
        }
    }
    result
}

fn check_release(device: &Device) -> anyhow::Result<()> {
    if !device.is_in_use() {
        return Ok(());
    }
    let user = Holders::ask()
        .get(&device.address)
        .map_or("another process".into(), |it| format!("the tenant {it}"));
    Err(Ending::Refused.because(format!("{} is in use by {user}; stop that first", device.address)))
}

impl DeviceCommand {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let find = |named: &[String]| {
            named.iter().map(|text| Device::find(text)).collect::<Result<Vec<_>, _>>()
        };
        // A device that an ended tenant still has a lease on would go back behind the operator's back.
        if matches!(self.command, Command::Bind { .. } | Command::Release { .. }) {
            lease::tidy().unwrap_or_else(|error| log::warn!("{error:#}"));
        }
        let devices = match self.command {
            Command::Add(it) => return it.execute(output),
            Command::Remove(it) => return it.execute(output),
            Command::Tidy { after } => {
                return after
                    .as_deref()
                    .map_or_else(lease::tidy, lease::keep)
                    .map(|()| Ending::Done);
            }
            Command::List => {
                Device::all().into_iter().filter(|it| it.is_network || it.is_on_vfio()).collect()
            }
            Command::Bind { devices, owner, force } => {
                let devices = find(&devices)?;
                bind(&devices, owner, force).map(|()| devices)?
            }
            Command::Release { devices } => {
                let devices = find(&devices)?;
                devices.iter().try_for_each(check_release)?;
                devices.iter().try_for_each(handover::release).map(|()| devices)?
            }
        };
        let now = describe(&devices);
        let head = heading(&[
            "address",
            "model",
            "interface",
            "driver",
            "pf",
            "vf",
            "mac",
            "node",
            "tenant",
            "group",
            "profile",
            "reset",
            "notes",
        ]);
        output.print(&now, || table([head].into_iter().chain(now.iter().map(row))))?;
        Ok(Ending::Done)
    }
}
