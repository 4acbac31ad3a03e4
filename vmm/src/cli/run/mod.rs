//! `ringfence run`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;

use super::output::Output;
use crate::cloud_hypervisor::{KnownFlags, Pod, answer_callers_pipe};
use crate::control::TenantName;
use crate::flags::{EndingFlags, EngineName, MachineFlags, ProtectionFlags};
use crate::host_config::HostConfig;
use crate::tenant_file::TenantFile;
use crate::{own_user, rlimits, signals};

mod check;
mod launch;
mod plan;

/// Run a tenant until its guest powers off
#[derive(Args)]
#[command(after_help = "\
Examples:
  ringfence run --config t1.toml
  ringfence run --name t1 --kernel vmlinux --initramfs initrd --cmdline console=ttyS0 \\
      --cpus 2 --memory 512M --serial tty \\
      --device path=/sys/bus/pci/devices/0000:03:00.0")]
pub struct Run {
    /// A tenant file. A flag replaces what it says
    #[arg(long)]
    config: Option<PathBuf>,
    /// Take only the first step of a launch, which opens no device and changes nothing, and print the tenant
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
    #[command(flatten)]
    ending: EndingFlags,
    /// Offer cloud-hypervisor's REST API, on that engine: path=<socket> or fd=<descriptor>
    #[arg(long)]
    api_socket: Option<String>,
    #[arg(skip)]
    pub passed_on: Vec<OsString>,
    #[arg(skip)]
    pub standing_in: bool,
    #[arg(skip)]
    pub runs_a_pod: bool,
}

impl Run {
    /// Returns the exit code.
    pub fn execute(mut self, output: Output) -> anyhow::Result<u8> {
        let _monitor = self.standing_in.then(|| answer_callers_pipe(&self.passed_on));
        if let Some(pod) = self.standing_in.then(Pod::of_caller).flatten() {
            self.name = self.name.or_else(|| pod.tenant_name());
            self.protection.label.splice(..0, pod.labels());
            self.runs_a_pod = true;
        }
        if self.protection.own_user {
            self.config
                .iter()
                .chain([&HostConfig::path()])
                .try_for_each(|path| own_user::check_safe_for_root(path))?;
        }
        if !self.standing_in {
            self.machine.spell_out()?;
        }
        let file = self.config.as_deref().map(TenantFile::load).transpose()?.unwrap_or_default();
        let from_file = self.fill_in(&file);
        let config = self.config.clone();
        // An engine names the flag that it cannot take, which is a line if it came from the file.
        let placed = |error: anyhow::Error| {
            let text = format!("{error:#}");
            let key =
                from_file.iter().find(|(flag, _)| text.starts_with(flag)).map(|(_, key)| *key);
            match (&config, key.and_then(|key| file.line_of(key))) {
                (Some(path), Some(line)) => {
                    error.context(format!("{}: line {line}", path.display()))
                }
                _ => error,
            }
        };

        self.take_known_flags().context("engine_flags").map_err(placed)?;
        let host = HostConfig::load()?;
        let name = self.name.clone().unwrap_or(TenantName::of_process(std::process::id()));
        rlimits::raise_soft_limits();
        if !self.check {
            signals::hold();
        }
        let needs = self
            .protection
            .own_user
            .then(|| self.needs_of_own_user(&name))
            .transpose()
            .map_err(placed)?;
        let place = needs.filter(|_| !self.check).map(|needs| self.become_own_user(&name, &needs));
        let place = place.transpose().map_err(placed)?;
        let plan = self.plan(&file.limits, &host).map_err(placed)?;
        if self.check {
            plan.rehearse().map_err(placed)?;
            let tenant = self.describe(&name, &plan);
            return Ok(output.print(&tenant, || check::as_table(&tenant)).map(|()| 0)?);
        }
        self.launch(name, plan, place)
    }

    /// A tenant file may have any flag among the engine's, and none may go round the checks.
    fn take_known_flags(&mut self) -> anyhow::Result<()> {
        if self.engine == Some(EngineName::CloudHypervisor) {
            let mut known = KnownFlags::of(&self.passed_on)?;
            known.machine.spell_out()?;
            self.passed_on = known.add_to(
                &mut self.machine,
                &mut self.protection.device,
                &mut self.api_socket,
            )?;
        }
        Ok(())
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
        fill(&mut self.ending.no_reboot, &file.rules.no_reboot);
        fill(&mut self.ending.timeout, &file.rules.timeout);
        fill(&mut self.ending.require_exit_code, &file.rules.require_exit_code);
        let engine_flags = file.engine_flags.iter().map(Into::into).collect();
        protection.label.splice(..0, file.labels.iter().cloned());
        let filled = [
            ("engine_flags", "engine_flags", fill(&mut self.passed_on, &engine_flags)),
            ("--device", "devices", fill(&mut protection.device, &file.devices)),
            ("--kernel", "kernel", fill(&mut machine.kernel, &file.machine.kernel)),
            ("--initramfs", "initramfs", fill(&mut machine.initramfs, &file.machine.initramfs)),
            ("--cmdline", "cmdline", fill(&mut machine.cmdline, &file.machine.cmdline)),
            ("--cpus", "cpus", fill(&mut machine.cpus, &file.machine.cpus)),
            ("--memory", "memory", fill(&mut machine.memory, &file.machine.memory)),
            ("--balloon", "balloon", fill(&mut machine.balloon, &file.machine.balloon)),
            ("--serial", "serial", fill(&mut machine.serial, &file.machine.serial)),
            ("--disk", "disks", fill(&mut machine.disk, &file.machine.disk)),
        ];
        filled
            .into_iter()
            .filter(|(.., filled)| *filled)
            .map(|(flag, key, _)| (flag, key))
            .collect()
    }
}
