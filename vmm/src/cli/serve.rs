//! `ringfence serve`.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::{Context, ensure};
use clap::Args;
use ringfence_backend::iommu::Iommu;

use super::output::Output;
use super::systemd;
use crate::cloud_hypervisor::Upstream;
use crate::control::{self, EngineHandle, Tenant, TenantName};
use crate::export::{Exports, Shared};
use crate::flags::{DeviceFlag, ProtectionFlags};
use crate::host_config::HostConfig;
use crate::outcome::Ending;
use crate::policy_choice::PolicyChoice;
use crate::rlimits;
use crate::sandbox::{Files, confine_server};

/// Offer protected devices over vfio-user to a VMM that someone else starts
///
/// The command prints cloud-hypervisor's flags for the sockets. That VMM holds the devices, so their DMA
/// outlives a killed ringfence: make the VMM end with it, as ringfence-vmm@.service does.
#[derive(Args)]
#[command(after_help = "\
Example:
  ringfence serve --name t1 --vcpus 2 --device path=/sys/bus/pci/devices/0000:03:00.0")]
pub struct Serve {
    /// What other commands call this tenant
    #[arg(long)]
    name: TenantName,
    /// The most vCPUs that the guest will have; each gets a request queue
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    vcpus: u16,
    /// cloud-hypervisor's --api-socket, through which a stop presses the guest's power button [default: vmm.sock, beside the devices' sockets]
    #[arg(long)]
    vmm_api: Option<PathBuf>,
    #[command(flatten)]
    protection: ProtectionFlags,
}

struct Handle {
    shared: Arc<Shared>,
    vmm: Upstream,
    stop: mpsc::Sender<()>,
}

impl Serve {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let host = HostConfig::load()?;
        let policies =
            PolicyChoice::new(self.protection.policy.as_deref(), &Default::default(), &host)?;
        let terms = policies.for_tenant("")?;
        let devices = DeviceFlag::parse_all(&self.protection.device, &terms.policy, true);
        let devices = devices.context("--device")?;
        ensure!(!devices.is_empty(), "there is nothing to serve; give --device");
        rlimits::raise_soft_limits();

        let socket = control::Socket::claim(&self.name)?;
        let folder = socket.make_folder()?;
        if !self.protection.no_sandbox {
            confine_server(Files::of_tenant(&socket.path), &folder.0)?;
        }
        let mut exports =
            Exports::new(&folder.0, terms, self.vcpus, self.protection.assignment(&host))?;
        // The size of the guest's RAM is known only once the VMM connects.
        let offers = exports.add(&devices, &[], 0)?;
        let (stop, stopped) = mpsc::channel();
        let vmm = Upstream::of_another(self.vmm_api.unwrap_or(folder.0.join("vmm.sock")));
        let engine = Arc::new(Handle { shared: exports.shared.clone(), vmm, stop });
        let ProtectionFlags { label, stop_timeout, .. } = self.protection;
        let tenant =
            control::serve(&socket, Tenant::new(self.name, &label, stop_timeout, None, engine))?;

        let flags: Vec<_> = offers.iter().map(|offer| offer.flag_value()).collect();
        let flags = format!("--user-device {}", flags.join(" "));
        fs::write(folder.0.join("vmm.env"), format!("RINGFENCE_DEVICES={flags}\n"))?;
        output.line(&offers, || flags)?;
        systemd::say_ready().context("cannot tell systemd that the sockets are ready")?;
        stopped.recv()?;
        tenant.check_failure().map(|()| Ending::Done)
    }
}

impl EngineHandle for Handle {
    fn name(&self) -> &'static str {
        "external"
    }

    fn vcpus(&self) -> u16 {
        self.shared.vcpus
    }

    fn memory_bytes(&self) -> u64 {
        self.shared.ram.bytes()
    }

    fn iommu(&self) -> Arc<Iommu> {
        self.shared.iommu.clone()
    }

    /// Without the VMM's API, the devices only keep working while someone else stops the guest.
    fn press_power_button(&self) -> bool {
        self.vmm.press_power_button(true);
        self.shared.ram.bytes() > 0
    }

    fn stop(&self) {
        // The send fails only once the tenant is ending.
        let _ = self.stop.send(());
    }
}
