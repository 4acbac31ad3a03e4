//! `ringfence run`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use ringfence_policies::options::OptionError;

use super::arguments;
use super::output::Output;
use crate::cloud_hypervisor::{self, Binary, Launcher, NamedFiles};
use crate::control::{self, Tenant, TenantName};
use crate::flags::{DeviceFlag, EngineName, MachineFlags, ProtectionFlags};
use crate::host_config::HostConfig;
use crate::policy_choice::PolicyChoice;
use crate::sandbox::{Files, Role, restrict_calls};
use crate::tenant_file::TenantFile;
use crate::{embedded, rlimits};

mod check;

/// Run a tenant until its guest powers off
#[derive(Args)]
#[command(after_help = "\
Examples:
  ringfence run --config t1.toml
  ringfence run --name t1 --kernel vmlinux --initramfs initrd --cmdline console=ttyS0 \\
      --cpus boot=2 --memory size=512M --serial tty \\
      --device path=/sys/bus/pci/devices/0000:03:00.0")]
pub struct Run {
    /// A tenant file. A flag replaces what it says
    #[arg(long)]
    config: Option<PathBuf>,
    /// Print the tenant that would run, and end. It opens no device
    #[arg(long)]
    check: bool,
    /// What other commands call this tenant [default: the file's name, or tenant-<process id>]
    #[arg(long)]
    name: Option<TenantName>,
    /// What runs the guest [default: embedded]
    #[arg(long)]
    engine: Option<EngineName>,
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

enum EngineConfig {
    Embedded(embedded::Config),
    CloudHypervisor(Binary, Box<cloud_hypervisor::Config>),
}

impl Run {
    /// Returns the exit code.
    pub fn execute(mut self, output: Output) -> anyhow::Result<u8> {
        let file = self.config.as_deref().map(TenantFile::load).transpose()?.unwrap_or_default();
        let from_file = self.fill_in(&file);
        // An engine names the flag that it cannot take, which is a line if it came from the file.
        let placed = |error: anyhow::Error| {
            let text = format!("{error:#}");
            let key =
                from_file.iter().find(|(flag, _)| text.starts_with(flag)).map(|(_, key)| *key);
            match (&self.config, key.and_then(|key| file.line_of(key))) {
                (Some(path), Some(line)) => {
                    error.context(format!("{}: line {line}", path.display()))
                }
                _ => error,
            }
        };

        let host = HostConfig::load()?;
        let policies = PolicyChoice::new(self.protection.policy.as_deref(), &file.limits, &host)?;
        let engine = self.engine_config(&host).map_err(placed)?;
        let terms = policies.for_tenant(&match &engine {
            EngineConfig::Embedded(config) => config.boot.cmdline.clone(),
            EngineConfig::CloudHypervisor(_, config) => config.words().map_err(placed)?,
        })?;
        let devices =
            DeviceFlag::parse_all(&self.protection.device, &terms.policy, !self.standing_in);
        let devices = devices.context("--device").map_err(placed)?;
        let name = self.name.clone().unwrap_or(TenantName::of_process(std::process::id()));
        if self.check {
            self.check_files().map_err(placed)?;
            let tenant = self.describe(&name, &terms, &devices);
            return Ok(output.print(&tenant, || check::as_table(&tenant)).map(|()| 0)?);
        }

        rlimits::raise_soft_limits();
        let (assignment, own_files) = (self.protection.assignment(&host), self.own_files());
        let file = self.config.as_deref().map(std::path::absolute).transpose()?;
        let tenant = |engine| {
            Tenant::new(
                name.clone(),
                &self.protection.label,
                self.protection.stop_timeout,
                file,
                engine,
            )
        };
        let sandboxed = !self.protection.no_sandbox;
        let (code, tenant) = match engine {
            EngineConfig::Embedded(config) => {
                let socket = control::Socket::claim(&name)?;
                if sandboxed {
                    config.add_files(Files::of_tenant(&socket.path)).restrict()?;
                }
                let engine =
                    embedded::Engine::new(config, &devices, terms, assignment, &own_files)?;
                let tenant = control::serve(&socket, tenant(engine.handle()))?;
                engine.start_to_map_ram()?;
                if sandboxed {
                    restrict_calls(Role::Vmm)?;
                }
                (engine.run(), tenant)
            }
            EngineConfig::CloudHypervisor(binary, config) => {
                let named = NamedFiles::open(&config, &own_files)?;
                let launcher = Launcher::new(binary, &config, &named.made())?;
                let socket = control::Socket::claim(&name)?;
                let folder = socket.make_folder()?;
                let files = Files::of_tenant(&socket.path);
                let engine = cloud_hypervisor::Engine::start(
                    launcher, *config, named, &devices, policies, folder, files,
                )?;
                let tenant = control::serve(&socket, tenant(engine.handle()))?;
                (engine.wait(), tenant)
            }
        };
        tenant.check_failure().and(code)
    }

    /// Those that a log must not be written to.
    fn own_files(&self) -> Vec<PathBuf> {
        self.machine.files().chain(self.config.clone()).collect()
    }

    /// Returns the flags that came from the file, each with its key there.
    fn fill_in(&mut self, file: &TenantFile) -> Vec<(&'static str, &'static str)> {
        fn fill<T: Clone + Default + PartialEq>(flag: &mut T, from_file: &T) -> bool {
            let is_unset = *flag == T::default();
            if is_unset {
                *flag = from_file.clone();
            }
            is_unset
        }
        let (machine, protection) = (&mut self.machine, &mut self.protection);
        fill(&mut self.name, &file.name);
        fill(&mut self.engine, &file.engine);
        fill(&mut protection.policy, &file.policy);
        fill(&mut protection.may_trap, &file.may_trap);
        fill(&mut protection.host_iommu, &file.host_iommu);
        fill(&mut protection.stop_timeout, &file.stop_timeout);
        fill(&mut machine.cmdline, &file.machine.cmdline);
        fill(&mut self.passed_on, &file.engine_flags.iter().map(Into::into).collect());
        protection.label.splice(..0, file.labels.iter().cloned());
        let filled = [
            ("--device", "devices", fill(&mut protection.device, &file.devices)),
            ("--kernel", "kernel", fill(&mut machine.kernel, &file.machine.kernel)),
            ("--initramfs", "initramfs", fill(&mut machine.initramfs, &file.machine.initramfs)),
            ("--cpus", "cpus", fill(&mut machine.cpus, &file.machine.cpus)),
            ("--memory", "memory", fill(&mut machine.memory, &file.machine.memory)),
            ("--serial", "serial", fill(&mut machine.serial, &file.machine.serial)),
            ("--disk", "disks", fill(&mut machine.disk, &file.machine.disk)),
        ];
        filled
            .into_iter()
            .filter(|(.., filled)| *filled)
            .map(|(flag, key, _)| (flag, key))
            .collect()
    }

    fn engine_config(&self, host: &HostConfig) -> anyhow::Result<EngineConfig> {
        if self.engine.unwrap_or_default() == EngineName::Embedded {
            self.refuse_other_engines_flags()?;
            return embedded::Config::parse(&self.machine).map(EngineConfig::Embedded);
        }
        let binary = Binary::find(host)?;
        binary.become_it_if_only_asked(&self.passed_on)?;
        let config = cloud_hypervisor::Config {
            machine: self.machine.clone(),
            passed_on: self.passed_on.clone(),
            api_socket: self.api_socket.clone(),
            standing_in: self.standing_in,
            assignment: self.protection.assignment(host),
            sandboxed: !self.protection.no_sandbox,
        };
        Ok(EngineConfig::CloudHypervisor(binary, Box::new(config)))
    }

    fn refuse_other_engines_flags(&self) -> anyhow::Result<()> {
        const FIX: &str = "if it is cloud-hypervisor's, add --engine cloud-hypervisor";
        if let Some(first) = self.passed_on.first() {
            let flag = self
                .passed_on
                .iter()
                .find_map(arguments::long_name)
                .map_or(first.to_string_lossy(), Into::into);
            let known = arguments::run_flags();
            let known: Vec<_> = known.iter().map(String::as_str).collect();
            bail!("{}; {FIX}", OptionError::unknown("flag for the embedded engine", &flag, &known));
        }
        if self.api_socket.is_some() {
            bail!("the embedded engine has no --api-socket; add --engine cloud-hypervisor");
        }
        Ok(())
    }
}
