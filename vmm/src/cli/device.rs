//! `ringfence device`.

use anyhow::Context;
use clap::{Args, Subcommand};

use super::output::{Output, heading, table};
use crate::host::device::Device;
use crate::host::handover;
use crate::process::outcome::Ending;

/// List the host's NICs, and move them to vfio-pci and back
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
}

fn user_id(name: &str) -> Result<u32, String> {
    let named = || nix::unistd::User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
    name.parse().ok().or_else(named).ok_or("there is no such user".into())
}

fn row(device: &Device) -> Vec<String> {
    let or_dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("-".into());
    let mates: Vec<_> = device.groupmates().into_iter().map(|mate| mate.address).collect();
    let notes = [
        device.is_virtual_function.then(|| "a virtual function".into()),
        device.is_in_use().then(|| "in use".into()),
        (!mates.is_empty()).then(|| format!("shares its group with {}", mates.join(" and "))),
    ];
    vec![
        device.address.clone(),
        device.model.clone(),
        or_dash(Some(device.interfaces.join(","))),
        or_dash(device.driver.clone()),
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

impl DeviceCommand {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let find = |named: &[String]| {
            named.iter().map(|text| Device::find(text)).collect::<Result<Vec<_>, _>>()
        };
        let devices = match self.command {
            Command::List => {
                Device::all().into_iter().filter(|it| it.is_network || it.is_on_vfio()).collect()
            }
            Command::Bind { devices, owner, force } => {
                let devices = find(&devices)?;
                bind(&devices, owner, force).map(|()| devices)?
            }
            Command::Release { devices } => {
                let devices = find(&devices)?;
                devices.iter().try_for_each(handover::check_release)?;
                devices.iter().try_for_each(handover::release).map(|()| devices)?
            }
        };
        let now: Vec<_> = devices.iter().filter_map(|device| Device::at(&device.address)).collect();
        let head = heading(&[
            "address",
            "model",
            "interface",
            "driver",
            "group",
            "profile",
            "reset",
            "notes",
        ]);
        output.print(&now, || table([head].into_iter().chain(now.iter().map(row))))?;
        Ok(Ending::Done)
    }
}
