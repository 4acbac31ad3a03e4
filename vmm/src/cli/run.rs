//! `ringfence run`, which is also how ringfence stands in for cloud-hypervisor.

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use ringfence_policies::options::OptionError;
use serde_json::{Map, Value, json};

use super::arguments;
use super::moving::{awaited_socket, take_call};
use super::output::{Output, table};
use crate::config::flags::RunFlags;
use crate::config::{Author, EngineFlags, EngineName, HostConfig, TenantSpec, flag, tenant_file};
use crate::confine::own_user;
use crate::engines::cloud_hypervisor::{Pod, answer_callers_pipe};
use crate::engines::{self, Predecessor};
use crate::process::heirlooms;
use crate::tenant::snapshot::{self, Caller, Saved};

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
    /// Start the guest that `ringfence snapshot` has saved in this folder. --name, --device and --disk replace what it had
    #[arg(long, conflicts_with = "config", value_name = "FOLDER")]
    restore: Option<PathBuf>,
    /// Wait on unix:<path> for the guest that `ringfence migrate` sends. --name, --device and --disk replace what it had, as do the devices and limits of --config
    #[arg(long, conflicts_with_all = ["restore", "check"], value_name = "SOCKET", value_parser = unix_path)]
    incoming: Option<PathBuf>,
    /// With --incoming, end after a caller that only checks too
    #[arg(long, hide = true)]
    once: bool,
    /// Take the place of the tenant that has started this process
    #[arg(long, hide = true, conflicts_with_all = ["config", "restore", "check", "incoming"])]
    succeed: bool,
    /// Take only the first step of a launch, which opens no device and changes nothing, and print the tenant
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    flags: RunFlags,
    #[arg(skip)]
    pub passed_on: EngineFlags,
    #[arg(skip)]
    pub standing_in: bool,
}

fn unix_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = text.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("unix"));
    path.map(|(_, path)| path.into()).ok_or("give unix:<path>")
}

/// The tenant that a moving guest has had, with the operator's changes in `spec`.
fn tenant_of(
    saved: &Saved,
    spec: &mut TenantSpec,
    own_file: Option<TenantSpec>,
) -> anyhow::Result<TenantSpec> {
    let (manifest, moving) =
        (&saved.manifest, saved.manifest.moving.as_ref().context("it does not move")?);
    ensure!(
        manifest.clients_vm.is_none(),
        "its VM belongs to a client of an API socket; use vm.receive-migration"
    );
    let mut tenant = tenant_file::from_text(&manifest.tenant_file)?;
    for (flag, words) in [
        (flag::NAME, moving.name.as_slice()),
        (flag::DEVICE, &moving.devices),
        (flag::DISK, &moving.disks),
    ] {
        spec.add_unless_set(flag, words)?;
    }
    // A unit's own file knows this host's devices and limits.
    if let Some(own) = own_file {
        if spec.devices.is_empty() && own.devices.len() == tenant.devices.len() {
            spec.devices = own.devices;
        }
        tenant.limits = own.limits.and(&tenant.limits);
    }
    Ok(tenant)
}

fn as_table(tenant: &Map<String, Value>) -> String {
    let is_set = |(_, value): &(_, &Value)| ![json!(null), json!([]), json!({})].contains(value);
    table(tenant.iter().filter(is_set).map(|(key, value)| {
        vec![key.clone(), value.as_str().map_or(value.to_string(), Into::into)]
    }))
}

/// The embedded engine takes no further flags, so the first is probably a typing mistake.
fn refuse_engine_flags(flags: &EngineFlags) -> anyhow::Result<()> {
    let Some(first) = flags.words().into_iter().next() else { return Ok(()) };
    let long = flags.names().find_map(|name| name.strip_prefix("--"));
    let known = arguments::run_flags();
    let error = OptionError::unknown(
        "flag for the embedded engine",
        long.unwrap_or(&first.to_string_lossy()),
        &Vec::from_iter(known.iter().map(String::as_str)),
    );
    Err(anyhow!("{error}; if it is cloud-hypervisor's, add --engine cloud-hypervisor"))
}

impl Run {
    /// What the command line alone says.
    fn given(&self) -> anyhow::Result<TenantSpec> {
        let mut spec = TenantSpec { engine_flags: self.passed_on.clone(), ..Default::default() };
        let pod = self.standing_in.then(Pod::of_caller).flatten();
        if self.standing_in {
            spec.author = Author::FleetEngine { runs_a_pod: pod.is_some() };
        }
        self.flags.add_to(&mut spec)?;
        pod.into_iter().for_each(|pod| pod.name_tenant(&mut spec));
        Ok(spec)
    }

    /// Returns the guest that another tenant sends, if this is to wait for one, and the tenant's own file.
    fn await_guest(&self, given: &TenantSpec) -> anyhow::Result<Option<(Saved, Option<PathBuf>)>> {
        if self.succeed {
            let (Predecessor { launched, file, .. }, socket) = Predecessor::find()?;
            let caller = Caller::new(socket)?;
            let take = || {
                let mut saved = Saved::receive(&caller, Vec::new())?;
                heirlooms::inherit(saved.take_handover()?.into_iter());
                // Otherwise this would open whichever devices the predecessor names.
                ensure!(saved.conveyed.is_some(), "the predecessor has passed no devices on");
                saved.manifest.vouch_for(&launched).map(|_| Some((saved, file)))
            };
            return take().inspect_err(|error| caller.refuse(error));
        }
        let of_unit = given
            .name
            .as_ref()
            .filter(|_| self.config.is_some() && !self.check)
            .and_then(awaited_socket);
        let file = self.config.as_deref().map(std::path::absolute).transpose()?;
        let only_once = self.once || of_unit.is_some();
        self.incoming
            .clone()
            .or(of_unit)
            .map(|path| Ok((take_call(&path, only_once)?, file)))
            .transpose()
    }

    fn spec(
        &self,
        mut spec: TenantSpec,
        moving: Option<(Saved, Option<PathBuf>)>,
    ) -> anyhow::Result<(TenantSpec, Option<Saved>)> {
        let saved_file = self.restore.as_ref().map(|folder| folder.join(snapshot::TENANT_FILE));
        if spec.own_user && !self.succeed {
            let host_file = HostConfig::path();
            self.config
                .iter()
                .chain(&saved_file)
                .chain([&host_file])
                .try_for_each(|it| own_user::check_safe_for_root(it))?;
        }
        let own_file = self.config.as_deref().map(tenant_file::load).transpose()?;
        let saved = match (moving, self.restore.as_deref().zip(saved_file)) {
            (Some((saved, file)), _) => {
                let tenant = tenant_of(&saved, &mut spec, own_file)?;
                spec.fill_in_saved(TenantSpec { labels: saved.manifest.labels.clone(), ..tenant })?;
                let handover = saved
                    .manifest
                    .moving
                    .iter()
                    .flat_map(|it| &it.handover)
                    .filter(|_| self.succeed);
                spec.devices
                    .iter_mut()
                    .zip(handover.flat_map(|it| &it.device_paths))
                    .for_each(|(it, path)| it.path = path.clone());
                spec.file = file;
                Some(saved)
            }
            (None, Some((folder, file))) => {
                let saved = Saved::open(folder)?;
                ensure!(
                    saved.manifest.clients_vm.is_none(),
                    "a client of an API socket has made that snapshot; use vm.restore"
                );
                spec.fill_in_saved(TenantSpec {
                    labels: saved.manifest.labels.clone(),
                    ..tenant_file::load(&file)?
                })?;
                Some(saved)
            }
            (None, None) => {
                own_file.into_iter().for_each(|file| spec.fill_in(file));
                None
            }
        };
        spec.choose_engine();
        let adopted = match spec.engine_name() {
            EngineName::CloudHypervisor => spec.adopt_engine_flags(),
            _ if self.passed_on.names().next().is_some() => refuse_engine_flags(&spec.engine_flags),
            _ => refuse_engine_flags(&spec.engine_flags).context(flag::ENGINE_FLAGS),
        };
        adopted.map_err(|error| spec.origins.locate(error))?;
        spec.add_host(HostConfig::load()?);
        Ok((spec, saved))
    }

    /// Returns the exit code.
    pub fn execute(self, output: Output) -> anyhow::Result<u8> {
        let _monitor = self.standing_in.then(|| answer_callers_pipe(&self.passed_on));
        let given = self.given()?;
        let moving = self.await_guest(&given)?;
        let caller = moving.as_ref().and_then(|(saved, _)| saved.caller().cloned());
        let is_rehearsal =
            moving.iter().flat_map(|it| &it.0.manifest.moving).any(|it| it.is_rehearsal);
        match self
            .run(given, moving, output)
            .inspect_err(|error| caller.iter().for_each(|it| it.refuse(error)))
        {
            // The caller has heard how the checks went.
            Err(_) if is_rehearsal => Ok(0),
            result => result,
        }
    }

    fn run(
        &self,
        given: TenantSpec,
        moving: Option<(Saved, Option<PathBuf>)>,
        output: Output,
    ) -> anyhow::Result<u8> {
        let (spec, saved) = self.spec(given, moving)?;
        let origins = spec.origins.clone();
        if !self.check {
            return engines::launch(spec, saved, &|_, _| Ok(()))
                .map_err(|error| origins.locate(error));
        }
        let tenant = engines::rehearse(spec, saved).map_err(|error| origins.locate(error))?;
        Ok(output.print(&tenant, || as_table(&tenant)).map(|()| 0)?)
    }
}
