//! `ringfence run`.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use clap::Args;
use ringfence_policies::Policy;

use crate::control::{self, Tenant, TenantName};
use crate::flags::{DeviceFlag, MachineFlags};
use crate::{embedded, limits};

/// Run a tenant until its guest powers off
#[derive(Args)]
#[command(after_help = "\
Example:
  ringfence run --name t1 --kernel vmlinux --initramfs initrd --cmdline console=ttyS0 \\
      --cpus boot=2 --memory size=512M --serial tty \\
      --device path=/sys/bus/pci/devices/0000:03:00.0 --policy persistent")]
pub struct Run {
    /// What other commands call this tenant [default: tenant-<process id>]
    #[arg(long)]
    name: Option<TenantName>,
    #[command(flatten)]
    machine: MachineFlags,
    /// A host device on vfio-pci: path=<sysfs path>[,iommu=on|off][,id=<name>][,pci_device_id=<slot>]
    #[arg(long, num_args = 1..)]
    device: Vec<String>,
    /// direct-map, single-use, shared or persistent, then any ,key=value
    #[arg(long, default_value = "persistent")]
    policy: String,
}

impl Run {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let policy: Policy = self.policy.parse().context("--policy")?;
        let devices = self.device.iter().map(|text| DeviceFlag::parse(text, &policy));
        let devices = devices.collect::<Result<Vec<_>, _>>().context("--device")?;
        let config = embedded::Config::parse(&self.machine)?;
        let name = self.name.unwrap_or_else(TenantName::of_this_process);
        limits::raise_soft_limits();

        let socket = control::Socket::claim(&name)?;
        let engine = embedded::Engine::new(config, &devices, policy)?;
        let tenant = Tenant { name, engine: engine.handle() };
        control::serve(&socket, Arc::new(tenant))?;
        engine.run().map(ExitCode::from)
    }
}
