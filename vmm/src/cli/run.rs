//! `ringfence run`, which is also how ringfence stands in for cloud-hypervisor.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use ringfence_policies::options::OptionError;
use serde_json::{Map, Value, json};

use super::arguments;
use super::output::{Output, table};
use crate::config::flags::RunFlags;
use crate::config::{Author, EngineFlags, EngineName, HostConfig, TenantSpec, flag, tenant_file};
use crate::confine::own_user;
use crate::engines;
use crate::engines::cloud_hypervisor::{Pod, answer_callers_pipe};
use crate::tenant::snapshot::{self, Saved};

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
    fn spec(&self) -> anyhow::Result<(TenantSpec, Option<Saved>)> {
        let saved_file = self.restore.as_ref().map(|folder| folder.join(snapshot::TENANT_FILE));
        let mut spec = TenantSpec { engine_flags: self.passed_on.clone(), ..Default::default() };
        let pod = self.standing_in.then(Pod::of_caller).flatten();
        if self.standing_in {
            spec.author = Author::FleetEngine { runs_a_pod: pod.is_some() };
        }
        self.flags.add_to(&mut spec)?;
        pod.into_iter().for_each(|pod| pod.name_tenant(&mut spec));
        if spec.own_user {
            let host_file = HostConfig::path();
            self.config
                .iter()
                .chain(&saved_file)
                .chain([&host_file])
                .try_for_each(|it| own_user::check_safe_for_root(it))?;
        }
        if let Some(path) = &self.config {
            spec.fill_in(tenant_file::load(path)?);
        }
        let saved = self.restore.as_deref().map(Saved::open).transpose()?;
        if let Some((path, saved)) = saved_file.zip(saved.as_ref()) {
            let labels = saved.manifest.labels.clone();
            spec.fill_in_saved(TenantSpec { labels, ..tenant_file::load(&path)? })?;
        }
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
        let (spec, saved) = self.spec()?;
        let origins = spec.origins.clone();
        if !self.check {
            return engines::launch(spec, saved, &|_, _| Ok(()))
                .map_err(|error| origins.locate(error));
        }
        let tenant = engines::rehearse(spec, saved).map_err(|error| origins.locate(error))?;
        Ok(output.print(&tenant, || as_table(&tenant)).map(|()| 0)?)
    }
}
