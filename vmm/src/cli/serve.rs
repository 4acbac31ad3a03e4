//! `ringfence serve`.

use clap::Args;

use super::output::Output;
use crate::config::flags::ServeFlags;
use crate::config::{EngineName, HostConfig, TenantSpec};
use crate::confine::own_user;
use crate::engines;

/// Offer protected devices over vfio-user to a VMM that someone else starts
///
/// The command prints cloud-hypervisor's flags for the sockets. That VMM holds the devices, so their DMA
/// outlives a killed ringfence: make the VMM end with it, as ringfence-vmm@.service does.
/// The VMM must have no balloon of its own.
#[derive(Args)]
#[command(
    mut_arg("name", |name| name.required(true).help("What other commands call this tenant")),
    after_help = "\
Example:
  ringfence serve --name t1 --vcpus 2 --device path=/sys/bus/pci/devices/0000:03:00.0"
)]
pub struct Serve {
    #[command(flatten)]
    flags: ServeFlags,
}

impl Serve {
    pub fn execute(self, output: Output) -> anyhow::Result<u8> {
        let mut spec = TenantSpec { engine: Some(EngineName::External), ..Default::default() };
        self.flags.add_to(&mut spec)?;
        if spec.own_user {
            own_user::check_safe_for_root(&HostConfig::path())?;
        }
        spec.add_host(HostConfig::load()?);
        engines::launch(spec, None, &|offers, flags| output.line(&offers, || flags.into()))
    }
}
