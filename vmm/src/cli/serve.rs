//! `ringfence serve`.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::{env, fs};

use anyhow::{Context, ensure};
use clap::Args;
use ringfence_backend::iommu::Iommu;

use crate::control::{self, EngineHandle, Tenant, TenantName};
use crate::export::{Exports, Shared};
use crate::flags::{DeviceFlag, ProtectionFlags};
use crate::host_config::HostConfig;
use crate::limits;
use crate::policy_choice::PolicyChoice;

/// Offer protected devices over vfio-user to a VMM that someone else starts
///
/// It prints cloud-hypervisor's flags for the sockets. That VMM holds the devices, so their DMA
/// outlives a killed ringfence: make the VMM end with it, as the systemd units in ci/packaging do.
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
    #[command(flatten)]
    protection: ProtectionFlags,
}

struct Handle {
    shared: Arc<Shared>,
    stop: mpsc::Sender<()>,
}

impl Serve {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let policies = PolicyChoice::new(self.protection.policy.as_deref(), &HostConfig::load()?)?;
        let policy = policies.for_tenant("")?;
        let devices = DeviceFlag::parse_all(&self.protection.device, &policy, true);
        let devices = devices.context("--device")?;
        ensure!(!devices.is_empty(), "there is nothing to serve; give --device");
        limits::raise_soft_limits();

        let socket = control::Socket::claim(&self.name)?;
        let folder = socket.make_folder()?;
        let mut exports = Exports::new(&folder.0, policy, self.vcpus);
        // The size of the guest's RAM is known only once the VMM connects.
        let offers = exports.add(&devices, &[], 0)?;
        let (stop, stopped) = mpsc::channel();
        let engine = Arc::new(Handle { shared: exports.shared.clone(), stop });
        control::serve(&socket, Tenant { name: self.name, engine })?;

        let flags: Vec<_> = offers.iter().map(|offer| offer.flag_value()).collect();
        let flags = format!("--user-device {}", flags.join(" "));
        fs::write(folder.0.join("vmm.env"), format!("RINGFENCE_DEVICES={flags}\n"))?;
        writeln!(io::stdout(), "{flags}")?;
        tell_systemd("READY=1").context("cannot tell systemd that the sockets are ready")?;
        stopped.recv()?;
        Ok(ExitCode::SUCCESS)
    }
}

fn tell_systemd(state: &str) -> io::Result<()> {
    let Some(path) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match path.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&path),
    };
    UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address?).map(drop)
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

    fn stop(&self) {
        // It fails only once the tenant is ending.
        let _ = self.stop.send(());
    }
}
