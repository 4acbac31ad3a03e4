//! Tenant files: the flags of `ringfence run`, in TOML.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ringfence_backend::vfio::Backend;
use ringfence_policies::options::{self, OptionError, Pair, format_size, same_name};
use ringfence_policies::{Limits, Policy};
use toml::de::{DeTable, DeValue};

use crate::config_text::{self, Text, host_iommu, list, parse_toml, scalar};
use crate::control::{Label, TenantName};
use crate::flags::{DeviceFlag, EngineName, MachineFlags, stop_timeout};

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod save;

pub use save::{Saved, save_policy, with_policy};

const VERSION: &str = "1";
/// The first four are good names for labels too.
const KEYS: [&str; 18] = [
    "version",
    "name",
    "stop_timeout",
    "limits",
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
    pub machine: MachineFlags,
    pub engine_flags: Vec<String>,
    /// Each key's line.
    lines: Vec<(&'static str, usize)>,
}

/// Gives a bare first value its key, and makes paths relative to the file's folder.
fn spelt_out(text: &str, first_key: &str, folder: &Path) -> anyhow::Result<String> {
    let mut parts = Vec::new();
    for (index, part) in options::split(text)?.into_iter().enumerate() {
        let bare = (index == 0 && !first_key.is_empty()).then_some((first_key, part));
        let Some((key, value)) = part.split_once('=').or(bare) else {
            parts.push(part.to_lowercase());
            continue;
        };
        let (key, value) = (key.trim().to_lowercase(), value.trim());
        let value = match &*key {
            "size" | "hugepage_size" => format_size(Pair { key: &key, value }.size()?),
            "path" | "file" | "socket" => {
                let path = folder.join(value.trim_matches('"')).display().to_string();
                if path.contains(',') { format!("\"{path}\"") } else { path }
            }
            _ => value.into(),
        };
        parts.push(format!("{key}={value}"));
    }
    Ok(parts.join(","))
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
        let table = parse_toml(text)?;
        let mut entries: Vec<_> = table.iter().collect();
        // The version goes first, because a later one may have other keys.
        entries.sort_by_key(|(key, _)| (!same_name(key.get_ref(), "version"), key.span().start));
        let has_version =
            entries.first().is_some_and(|(key, _)| same_name(key.get_ref(), "version"));
        ensure!(has_version, "line 1: start it with version = {VERSION}");

        let mut file = Self::default();
        for (typed, value) in entries {
            let (line, typed) = (text.line_of(typed.span().start), typed.get_ref());
            let key = KEYS.into_iter().find(|key| same_name(typed, key));
            let key = key.ok_or_else(|| OptionError::unknown("key", &typed.to_lowercase(), &KEYS));
            let key = key.with_context(|| format!("line {line}"))?;
            ensure!(file.line_of(key).is_none(), "line {line}: {key} is given twice; keep one");
            file.lines.push((key, line));
            match (key, value.get_ref()) {
                ("labels", DeValue::Table(labels)) => file.add_labels(labels, text)?,
                ("limits", _) => file.limits = config_text::limits(value, text)?,
                (_, value) => {
                    file.set(key, value, folder).with_context(|| format!("line {line}: {key}"))?
                }
            }
        }
        Ok(file)
    }

    fn add_labels(&mut self, labels: &DeTable, text: &Text) -> anyhow::Result<()> {
        for (key, value) in labels {
            // In TOML, a line that is added at the end of the file lands in its last table.
            let is_stray = KEYS[4..].iter().any(|known| same_name(key.get_ref(), known));
            let line = text.line_of(key.span().start);
            ensure!(
                !is_stray,
                "line {line}: {} would be a label here; move it above [labels]",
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
            self.labels
                .push(label.with_context(|| format!("line {line}: label {:?}", key.get_ref()))?);
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &DeValue, folder: &Path) -> anyhow::Result<()> {
        let (machine, text) =
            (&mut self.machine, || scalar(value).map(|text| text.trim().to_owned()));
        match key {
            "version" => ensure!(
                text()? == VERSION,
                "this ringfence reads version {VERSION}, not {:?}",
                text()?
            ),
            "name" => self.name = Some(text()?.parse().map_err(anyhow::Error::msg)?),
            "engine" => self.engine = Some(Pair { key, value: &text()? }.choice(&EngineName::ALL)?),
            "policy" => self.policy = Some(text()?.parse::<Policy>()?.to_string()),
            "may_trap" => self.may_trap = Pair { key, value: &text()? }.toggle()?,
            "host_iommu" => self.host_iommu = Some(host_iommu(&text()?)?),
            "stop_timeout" => self.stop_timeout = Some(stop_timeout(&text()?)?),
            "devices" => {
                self.devices = list(value)?;
                self.devices.iter().try_for_each(|device| DeviceFlag::parse(device).map(drop))?;
            }
            "kernel" => machine.kernel = Some(folder.join(text()?)),
            "initramfs" => machine.initramfs = Some(folder.join(text()?)),
            "cmdline" => machine.cmdline = Some(text()?),
            "cpus" => machine.cpus = Some(spelt_out(&text()?, "boot", folder)?),
            "memory" => machine.memory = Some(spelt_out(&text()?, "size", folder)?),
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
