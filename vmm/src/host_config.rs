//! The host's settings, for tenants whose command line is written by someone else.

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use ringfence_backend::vfio::Backend;
use ringfence_policies::options::same_name;
use ringfence_policies::{Limits, Policy};
use serde::Deserialize;

use crate::config_text::{self, Text, host_iommu, parse_toml};
use crate::environment;

const PATH_VARIABLE: &str = "RINGFENCE_HOST_CONFIG";
const DEFAULT_PATH: &str = "/etc/ringfence/host.toml";
const VERSION: i64 = 1;

#[derive(Debug, Default)]
pub struct HostConfig {
    pub policy: Policy,
    pub limits: Limits,
    pub cloud_hypervisor: Option<PathBuf>,
    pub may_trap: bool,
    pub host_iommu: Backend,
    pub allow_unresettable: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Version1 {
    policy: Option<String>,
    cloud_hypervisor: Option<PathBuf>,
    #[serde(default)]
    may_trap: bool,
    host_iommu: Option<String>,
    #[serde(default)]
    allow_unresettable: bool,
}

impl HostConfig {
    /// Only the default file may be absent.
    pub fn load() -> anyhow::Result<Self> {
        let named = environment::path(PATH_VARIABLE);
        let path = named.clone().unwrap_or(DEFAULT_PATH.into());
        if named.is_none() && path.try_exists().is_ok_and(|exists| !exists) {
            return Ok(Self::default());
        }
        let config = Text::read(&path).and_then(|text| Self::parse(&text));
        config.with_context(|| path.display().to_string())
    }

    pub fn parse(text: &Text) -> anyhow::Result<Self> {
        let (spanned, typed) = (parse_toml(text)?, text.content.parse::<toml::Table>()?);
        let mut table = toml::Table::new();
        for (key, value) in typed {
            let key = key.to_lowercase().replace('-', "_");
            ensure!(table.insert(key.clone(), value).is_none(), "{key} is given twice; keep one");
        }
        let version = table.remove("version").and_then(|version| version.as_integer());
        let version = version.with_context(|| format!("start it with version = {VERSION}"))?;
        ensure!(version == VERSION, "it has version {version}; this ringfence reads {VERSION}");
        let limits = spanned.iter().find(|(key, _)| same_name(key.get_ref(), "limits"));
        let limits = limits.map(|(_, table)| config_text::limits(table, text)).transpose()?;
        table.remove("limits");
        let file: Version1 = table.try_into().map_err(|error: toml::de::Error| {
            anyhow!(error.to_string().trim().replace('\n', " "))
        })?;
        let policy = file.policy.map(|policy| policy.parse()).transpose()?;
        Ok(Self {
            policy: policy.unwrap_or_default(),
            limits: limits.unwrap_or_default(),
            cloud_hypervisor: file.cloud_hypervisor,
            may_trap: file.may_trap,
            allow_unresettable: file.allow_unresettable,
            host_iommu: host_iommu(file.host_iommu.as_deref().unwrap_or("auto"))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> anyhow::Result<HostConfig> {
        HostConfig::parse(&Text::decode(text.as_bytes())?)
    }

    #[test]
    fn a_file_is_read_as_editors_write_it() {
        let config = parse("\u{feff}# note\r\nversion = 1\r\npolicy = 'shared'").unwrap();
        assert_eq!((config.policy.name(), config.allow_unresettable), ("shared", false));
        assert!(parse("Version = 1\nAllow-Unresettable = true").unwrap().allow_unresettable);
    }

    #[test]
    fn limits_are_read_as_people_type_them() {
        let text =
            "version = 1\n[Limits]\nMax-Pinned = '64 MiB'\npolicies = ['Bounce', 'single_use']";
        let limits = parse(text).unwrap().limits;
        assert_eq!(limits.max_pinned, Some(64 << 20));
        assert_eq!(limits.policy_names().unwrap(), ["single-use", "bounce"]);
    }

    #[test]
    fn mistakes_are_named_in_one_line() {
        for (text, cause) in [
            ("", "version = 1"),
            ("version = 2\nnew = 1", "version 2"),
            ("version = 1\npolcy = 'shared'", "polcy"),
            ("version = 1\npolicy = 3", "policy"),
            ("version = 1\npolicy = shared", "line 2"),
            ("version = 1\npolicy = 'sharde'", "did you mean"),
            ("version = 1\nlimits = '64M'", "line 2: write limits as a table"),
            ("version = 1\n[limits]\nmay_trap = true", "line 3"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains('\n'), "{text}: {error}");
        }
    }
}
