//! `ringfence run`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Args, ValueEnum};
use ringfence_policies::options::OptionError;

use super::arguments;
use crate::cloud_hypervisor::{self, Binary, Launcher};
use crate::control::{self, Tenant, TenantName};
use crate::flags::{DeviceFlag, MachineFlags, ProtectionFlags};
use crate::host_config::HostConfig;
use crate::policy_choice::PolicyChoice;
use crate::{embedded, limits};

#[derive(Clone, Copy, ValueEnum)]
enum EngineName {
    /// Built in: direct kernel boot, serial, disks and assigned devices
    Embedded,
    /// The binary from CLOUD_HYPERVISOR or PATH, which gets every flag that is not listed here
    CloudHypervisor,
}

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
    /// What runs the guest
    #[arg(long, default_value = "embedded")]
    engine: EngineName,
    #[command(flatten)]
    machine: MachineFlags,
    #[command(flatten)]
    protection: ProtectionFlags,
    /// Offer cloud-hypervisor's REST API, on that engine: path=<socket> or fd=<descriptor>
    #[arg(long)]
    api_socket: Option<String>,
    #[arg(skip)]
    pub passed_on: Vec<OsString>,
    #[arg(skip)]
    pub standing_in: bool,
}

impl Run {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let host = HostConfig::load()?;
        let policies = PolicyChoice::new(self.protection.policy.as_deref(), &host)?;
        let policy = policies.for_tenant(self.machine.cmdline.as_deref().unwrap_or_default())?;
        let devices = DeviceFlag::parse_all(&self.protection.device, &policy, !self.standing_in);
        let devices = devices.context("--device")?;
        limits::raise_soft_limits();
        let name = self.name.clone().unwrap_or(TenantName::of_process(std::process::id()));

        let code = match self.engine {
            EngineName::Embedded => {
                self.refuse_other_engines_flags()?;
                let config = embedded::Config::parse(&self.machine)?;
                let socket = control::Socket::claim(&name)?;
                let engine = embedded::Engine::new(config, &devices, policy)?;
                control::serve(&socket, Tenant { name, engine: engine.handle() })?;
                engine.run()
            }
            EngineName::CloudHypervisor => {
                let binary = Binary::find(&host)?;
                let Self { machine, api_socket, passed_on, standing_in, .. } = self;
                binary.become_it_if_only_asked(&passed_on)?;
                let config =
                    cloud_hypervisor::Config { machine, passed_on, api_socket, standing_in };
                let launcher = Launcher::new(binary, standing_in)?;
                let socket = control::Socket::claim(&name)?;
                let engine = cloud_hypervisor::Engine::start(
                    launcher,
                    &config,
                    &devices,
                    policies,
                    socket.make_folder()?,
                )?;
                control::serve(&socket, Tenant { name, engine: engine.handle() })?;
                engine.wait()
            }
        };
        code.map(ExitCode::from)
    }

    fn refuse_other_engines_flags(&self) -> anyhow::Result<()> {
        const FIX: &str = "if it is cloud-hypervisor's, add --engine cloud-hypervisor";
        if let Some(flag) = self.passed_on.iter().find_map(arguments::long_name) {
            let known = arguments::run_flags();
            let known: Vec<_> = known.iter().map(String::as_str).collect();
            bail!("{}; {FIX}", OptionError::unknown("flag for the embedded engine", flag, &known));
        }
        if self.api_socket.is_some() {
            bail!("the embedded engine has no --api-socket; add --engine cloud-hypervisor");
        }
        Ok(())
    }
}
