//! Tenant files: the flags of `ringfence run`, in TOML.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ringfence_policies::options::same_name;
use toml::de::{DeTable, DeValue};

use super::key::{Count, Holder, Key};
use super::spec::keys_in;
use super::toml_text::{self, Text, list, read_keys, scalar};
use super::values::stop_timeout;
use super::{Places, TenantSpec, flag};

mod render;
pub(super) mod save;

pub use render::render;
pub use save::{Saved, save_policy, with_policy};

/// A line that is added at the end of a file lands in its last table. So a label with one of these
/// names is refused. The list cannot grow, because stored files may have labels of any other name.
const NEVER_LABELS: [&str; 14] = [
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

pub fn load(path: &Path) -> anyhow::Result<TenantSpec> {
    let load = || {
        let absolute = std::path::absolute(path)?;
        let folder = absolute.parent().map_or(PathBuf::new(), Path::to_owned);
        let mut spec = parse(&Text::read(path)?, &folder)?;
        spec.name = spec.name.or(path.file_stem().and_then(|stem| stem.to_str()?.parse().ok()));
        (spec.file, spec.origins.path) = (Some(absolute), path.into());
        anyhow::Ok(spec)
    };
    load().with_context(|| path.display().to_string())
}

/// The tenant file that [`render`] has made. All its paths are whole.
pub fn from_text(text: &str) -> anyhow::Result<TenantSpec> {
    let spec = parse(&Text::decode(text.as_bytes())?, "/".as_ref())?;
    Ok(TenantSpec { origins: Default::default(), ..spec })
}

/// Relative paths start from `folder`.
pub(super) fn parse(text: &Text, folder: &Path) -> anyhow::Result<TenantSpec> {
    let mut spec = TenantSpec::default();
    let names = keys_in(Places::FILE).map(|key| key.name);
    read_keys(
        text,
        &Vec::from_iter(["version", "limits"].into_iter().chain(names)),
        |name, line, value| {
            let Some(key) = keys_in(Places::FILE).find(|key| key.name == name) else {
                return toml_text::limits(value, text).map(|limits| spec.limits = limits);
            };
            spec.origins.lines.push((key.flag, line));
            match value.get_ref() {
                DeValue::Table(labels) if key.flag == flag::LABEL => {
                    add_labels(&mut spec, labels, text)
                }
                value => add(&mut spec, key, value, folder)
                    .with_context(|| format!("line {line}: {name}")),
            }
        },
    )?;
    Ok(spec)
}

fn add(spec: &mut TenantSpec, key: &Key, value: &DeValue, folder: &Path) -> anyhow::Result<()> {
    let words = match key.count {
        Count::Repeated => bail!("write it as a table: [{}], and then key = \"value\"", key.name),
        Count::List => list(value)?,
        Count::One | Count::Switch => vec![scalar(value)?.trim().into()],
    };
    words.iter().try_for_each(|word| key.add(spec, word.as_ref(), folder))
}

fn add_labels(spec: &mut TenantSpec, labels: &DeTable, text: &Text) -> anyhow::Result<()> {
    for (key, value) in labels {
        // Finding a line reads all that comes before it, so that is done only for a message.
        let (line, name) = (|| text.line_of(key.span().start), key.get_ref());
        let is_stray = NEVER_LABELS.iter().any(|known| same_name(name, known));
        ensure!(!is_stray, "line {}: {name} would be a label here; move it above [labels]", line());
        let value = scalar(value.get_ref());
        match keys_in(Places::FILE).find(|key| same_name(name, key.name)).map(|key| key.flag) {
            None | Some(flag::NAME) => {}
            // The operator probably meant the setting, and the guest would be cut off without it.
            Some(flag::STOP_TIMEOUT) => {
                let timeout = value.as_ref().ok().and_then(|it| stop_timeout(it).ok());
                spec.stop_timeout = spec.stop_timeout.or(timeout);
            }
            Some(_) => log::warn!(
                "line {}: {name} is only a label here; above [labels], it would be a setting",
                line()
            ),
        }
        let label = value.and_then(|it| format!("{name}={it}").parse().map_err(anyhow::Error::msg));
        spec.labels.add(label.with_context(|| format!("line {}: label {name:?}", line()))?);
    }
    Ok(())
}
