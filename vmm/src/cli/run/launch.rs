//! From a plan to a running guest, and to its verdict.

use std::sync::Arc;

use anyhow::Context;

use super::Run;
use super::plan::{EnginePlan, Plan};
use crate::boot_files::Opener;
use crate::cloud_hypervisor::{self, Surroundings};
use crate::console::terminal;
use crate::control::{self, Folder, Identity, Socket, Tenant, TenantName};
use crate::flags::DeviceFlag;
use crate::life::Life;
use crate::outcome::Ending;
use crate::own_user::{self, Needs, Use};
use crate::sandbox::{Files, Role, restrict_calls};
use crate::{embedded, logging, systemd};

/// Of the console, after a crash or a hang.
const LAST_LINES: usize = 20;

/// A tenant's name in the runtime folder.
pub struct Place {
    socket: Socket,
    folder: Option<Folder>,
}

impl Run {
    /// It changes nothing, and reads no file.
    pub(super) fn needs_of_own_user(&self, name: &TenantName) -> anyhow::Result<Needs> {
        anyhow::ensure!(
            self.name.is_some(),
            "--own-user makes a user that stays; give the tenant a --name"
        );
        let devices = self.protection.device.iter().map(|text| DeviceFlag::parse(text));
        let mut needs =
            Needs::of_devices(&devices.collect::<Result<Vec<_>, _>>().context("--device")?);
        needs.add_machine(&self.machine, &self.passed_on);
        needs.0.extend(self.config.iter().map(|file| (file.clone(), Use::Nothing)));
        needs.check(name).map(|()| needs)
    }

    /// All that needs root.
    pub(super) fn become_own_user(
        &self,
        name: &TenantName,
        needs: &Needs,
    ) -> anyhow::Result<Place> {
        let config = self.for_cloud_hypervisor(Default::default());
        let shape = config.shape()?;
        // A client can make a VM of any size.
        let most_bytes = shape.memory_bytes.saturating_add(shape.sizing.hotplug_bytes);
        let memory_bytes = if config.boots() { most_bytes } else { u64::MAX };
        let socket = Socket::claim(name)?;
        let folder = socket.make_folder()?;
        socket.vouch_for(self.config.as_deref()).context("cannot note the tenant's file")?;
        own_user::bound_memory(memory_bytes, self.protection.device.len())
            .context("cannot bound the tenant's memory")?;
        own_user::enter(name, &folder.0, needs)?;
        Ok(Place { socket, folder: Some(folder) })
    }

    /// Returns the exit code.
    pub(super) fn launch(
        &self,
        name: TenantName,
        plan: Plan,
        place: Option<Place>,
    ) -> anyhow::Result<u8> {
        let claim = || Socket::claim(&name).map(|socket| Place { socket, folder: None });
        let Place { socket, folder } = place.map_or_else(claim, Ok)?;
        let identity = Identity {
            name,
            labels: self.protection.label.clone(),
            file: self.config.as_deref().map(std::path::absolute).transpose()?,
            stop_timeout: self.protection.stop_timeout,
        };
        terminal::keep_running_in_the_background();
        let boots =
            !matches!(&plan.engine, EnginePlan::CloudHypervisor(_, config) if !config.boots());
        let (life, files, own_files) =
            (Life::new(self.ending.rules(boots)), Files::of_tenant(&socket.path), self.own_files());
        let serve = |engine| control::serve(&socket, Tenant::new(identity, engine, life.clone()));
        let Plan { engine, policies, terms, devices, assignment, .. } = plan;

        let (code, tenant) = match engine {
            EnginePlan::Embedded(plan) => {
                let is_sandboxed = !self.protection.no_sandbox;
                let opener = Opener::start(self.machine.boot_files().collect())?;
                if is_sandboxed {
                    plan.config.add_files(files).restrict()?;
                }
                logging::stop_waiting()?;
                // The sandbox would not let it be read, to empty it. The next launch does that.
                std::mem::forget(folder);
                let engine = embedded::Engine::new(
                    *plan,
                    &devices,
                    terms,
                    assignment,
                    &own_files,
                    opener,
                    life.clone(),
                )?;
                let tenant = serve(engine.handle())?;
                engine.start_to_map_ram()?;
                if is_sandboxed {
                    restrict_calls(Role::Vmm)?;
                }
                (engine.run(), tenant)
            }
            EnginePlan::CloudHypervisor(binary, config) => {
                let folder = folder.map_or_else(|| socket.make_folder(), Ok)?;
                let around = Surroundings {
                    devices: &devices,
                    policies,
                    own_files: &own_files,
                    folder,
                    files,
                    life: life.clone(),
                };
                let engine = cloud_hypervisor::Engine::start(binary, *config, around)?;
                let tenant = serve(engine.handle())?;
                if !boots {
                    systemd::say_ready().context("cannot tell systemd that the API is ready")?;
                }
                (engine.wait(), tenant)
            }
        };
        match tenant.conclude(code) {
            // A fleet engine ends each of its guests so, and takes any line of ours for a failure.
            Err(error) if self.standing_in && Ending::of(&error) == Ending::TimedOut => {
                Ok(Ending::TimedOut as u8)
            }
            verdict => verdict.inspect_err(|_| self.show_last_lines(&life)),
        }
    }

    /// They go with the tenant, unless they have gone somewhere else too.
    fn show_last_lines(&self, life: &Arc<Life>) {
        let is_a_job = self.ending.timeout.is_some() || self.ending.require_exit_code;
        let is_only_copy = self
            .machine
            .serial
            .as_deref()
            .is_none_or(|mode| mode != "tty" && !mode.starts_with("file="));
        if is_only_copy && (is_a_job || life.status().crash.is_some()) {
            life.console
                .last_lines(LAST_LINES)
                .iter()
                .for_each(|line| log::error!("console: {line}"));
        }
    }
}
