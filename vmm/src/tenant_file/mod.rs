//! Tenant files: the flags of `ringfence run`, in TOML.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ringfence_backend::vfio::Backend;
use ringfence_policies::options::{Pair, same_name};
use ringfence_policies::{Limits, Policy};
use toml::de::{DeTable, DeValue};

use crate::balloon;
use crate::config_text::{self, Text, host_iommu, list, read_keys, scalar};
use crate::control::{Label, TenantName};
use crate::flags::{DeviceFlag, EngineName, MachineFlags, run_timeout, stop_timeout};
use crate::life::Rules;
use crate::spelling::spelt_out;

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod save;

pub use save::{Saved, save_policy, with_policy};

/// How many of the keys, from the first on, are good names for labels too.
const LABEL_NAMES: usize = 8;
const KEYS: [&str; 22] = [
    "version",
    "name",
    "stop_timeout",
    "limits",
    "timeout",
    "no_reboot",
    "require_exit_code",
    "balloon",
    "labels",
    "engine",
    "policy",
    "devices",
    "may_trap",
    "host_iommu",
    "kernel",
    "initramfs",
    "cmdline",
    "cpus",
    "memory",
    "serial",
    "disks",
    "engine_flags",
];

#[derive(Default)]
pub struct TenantFile {
    pub name: Option<TenantName>,
    pub labels: Vec<Label>,
    pub engine: Option<EngineName>,
    pub policy: Option<String>,
    pub limits: Limits,
    pub devices: Vec<String>,
    pub may_trap: bool,
    pub host_iommu: Option<Backend>,
    pub stop_timeout: Option<Duration>,
    pub rules: Rules,
    pub machine: MachineFlags,
    pub engine_flags: Vec<String>,
    /// Each key's line.
    lines: Vec<(&'static str, usize)>,
}

impl TenantFile {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let load = || {
            let folder = std::path::absolute(path)?.parent().map_or(PathBuf::new(), Path::to_owned);
            let mut file = Self::parse(&Text::read(path)?, &folder)?;
            let stem = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
            file.name = file.name.or(stem);
            anyhow::Ok(file)
        };
        load().with_context(|| path.display().to_string())
    }

    fn parse(text: &Text, folder: &Path) -> anyhow::Result<Self> {
        let mut file = Self::default();
        read_keys(text, &KEYS, |key, line, value| {
            file.lines.push((key, line));
            match (key, value.get_ref()) {
                ("labels", DeValue::Table(labels)) => file.add_labels(labels, text),
                ("limits", _) => {
                    config_text::limits(value, text).map(|limits| file.limits = limits)
                }
                (_, value) => {
                    file.set(key, value, folder).with_context(|| format!("line {line}: {key}"))
                }
            }
        })?;
        Ok(file)
    }

    fn add_labels(&mut self, labels: &DeTable, text: &Text) -> anyhow::Result<()> {
        for (key, value) in labels {
            // In TOML, a line that is added at the end of the file lands in its last table.
            let is_stray = KEYS[LABEL_NAMES..].iter().any(|known| same_name(key.get_ref(), known));
            // Only for a mistake, because it reads all that comes before.
            let line = || text.line_of(key.span().start);
            ensure!(
                !is_stray,
                "line {}: {} would be a label here; move it above [labels]",
                line(),
                key.get_ref()
            );
            let label =
                |value| format!("{}={value}", key.get_ref()).parse().map_err(anyhow::Error::msg);
            let label = scalar(value.get_ref()).and_then(label);
            // Stored files may have this label, so it is not refused. But it is no cause for a cut.
            if same_name(key.get_ref(), "stop_timeout") {
                let timeout = scalar(value.get_ref()).ok().and_then(|it| stop_timeout(&it).ok());
                self.stop_timeout = self.stop_timeout.or(timeout);
            }
            if KEYS[4..LABEL_NAMES].iter().any(|known| same_name(key.get_ref(), known)) {
                log::warn!(
                    "line {}: {} is only a label here; above [labels], it would be a setting",
                    line(),
                    key.get_ref()
                );
            }
            self.labels.push(
                label.with_context(|| format!("line {}: label {:?}", line(), key.get_ref()))?,
            );
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &DeValue, folder: &Path) -> anyhow::Result<()> {
        let (machine, text) =
            (&mut self.machine, || scalar(value).map(|text| text.trim().to_owned()));
        match key {
            "name" => self.name = Some(text()?.parse().map_err(anyhow::Error::msg)?),
            "engine" => self.engine = Some(Pair { key, value: &text()? }.choice(&EngineName::ALL)?),
            "policy" => self.policy = Some(text()?.parse::<Policy>()?.to_string()),
            "may_trap" => self.may_trap = Pair { key, value: &text()? }.toggle()?,
            "host_iommu" => self.host_iommu = Some(host_iommu(&text()?)?),
            "stop_timeout" => self.stop_timeout = Some(stop_timeout(&text()?)?),
            "timeout" => self.rules.timeout = Some(run_timeout(&text()?)?),
            "no_reboot" => self.rules.no_reboot = Pair { key, value: &text()? }.toggle()?,
            "require_exit_code" => {
                self.rules.require_exit_code = Pair { key, value: &text()? }.toggle()?
            }
            "devices" => {
                self.devices = list(value)?;
                self.devices.iter().try_for_each(|device| DeviceFlag::parse(device).map(drop))?;
            }
            "kernel" => machine.kernel = Some(folder.join(text()?)),
            "initramfs" => machine.initramfs = Some(folder.join(text()?)),
            "cmdline" => machine.cmdline = Some(text()?),
            "cpus" => machine.cpus = Some(spelt_out(&text()?, "boot", folder)?),
            "memory" => machine.memory = Some(spelt_out(&text()?, "size", folder)?),
            "balloon" => {
                machine.balloon = Some(spelt_out(&text()?, "size", folder)?);
                machine.balloon.as_deref().map(balloon::parse).transpose()?;
            }
            "serial" => machine.serial = Some(spelt_out(&text()?, "", folder)?),
            "disks" => {
                let disks = list(value)?.into_iter().map(|disk| spelt_out(&disk, "path", folder));
                machine.disk = disks.collect::<Result<_, _>>()?;
            }
            "engine_flags" => self.engine_flags = list(value)?,
            _ => bail!("write it as a table: [labels], and then key = \"value\""),
        }
        Ok(())
    }

    pub fn line_of(&self, key: &str) -> Option<usize> {
        self.lines.iter().find(|(known, _)| *known == key).map(|(_, line)| *line)
    }
}
