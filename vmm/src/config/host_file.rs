//! The host's settings, for tenants whose command line is written by someone else.

use std::path::PathBuf;

use anyhow::Context;
use ringfence_backend::vfio::{Allowed, Backend};
use ringfence_policies::options::Pair;
use ringfence_policies::{Limits, Policy};

use super::toml_text::{self, Text, read_keys, scalar};
use super::values::host_iommu;
use crate::process::environment;

const PATH_VARIABLE: &str = "RINGFENCE_HOST_CONFIG";
pub(super) const DEFAULT_PATH: &str = "/etc/ringfence/host.toml";
const KEYS: [&str; 9] = [
    "version",
    "policy",
    "limits",
    "cloud_hypervisor",
    "may_trap",
    "host_iommu",
    "allow_unresettable",
    "allow_ats",
    "allow_mmio_stale_data",
];

#[derive(Clone, Debug, Default)]
pub struct HostConfig {
    pub policy: Policy,
    pub limits: Limits,
    pub cloud_hypervisor: Option<PathBuf>,
    pub may_trap: bool,
    pub host_iommu: Backend,
    pub allowed: Allowed,
}

impl HostConfig {
    pub fn path() -> PathBuf {
        environment::path(PATH_VARIABLE).unwrap_or(DEFAULT_PATH.into())
    }

    /// Only the default file may be absent.
    pub fn load() -> anyhow::Result<Self> {
        let path = Self::path();
        if environment::path(PATH_VARIABLE).is_none()
            && path.try_exists().is_ok_and(|exists| !exists)
        {
            return Ok(Self::default());
        }
        let config = Text::read(&path).and_then(|text| Self::parse(&text));
        config.with_context(|| path.display().to_string())
    }

    pub fn parse(text: &Text) -> anyhow::Result<Self> {
        let mut config = Self::default();
        read_keys(text, &KEYS, |key, line, value| match key {
            "limits" => toml_text::limits(value, text).map(|limits| config.limits = limits),
            _ => scalar(value.get_ref())
                .and_then(|value| config.set(key, value.trim()))
                .with_context(|| format!("line {line}: {key}")),
        })?;
        Ok(config)
    }

    fn set(&mut self, key: &str, value: &str) -> anyhow::Result<()> {
        match key {
            "policy" => self.policy = value.parse()?,
            "cloud_hypervisor" => self.cloud_hypervisor = Some(value.into()),
            "may_trap" => self.may_trap = Pair { key, value }.toggle()?,
            "host_iommu" => self.host_iommu = host_iommu(value)?,
            "allow_ats" => self.allowed.ats = Pair { key, value }.toggle()?,
            "allow_mmio_stale_data" => {
                self.allowed.mmio_stale_data = Pair { key, value }.toggle()?
            }
            _ => self.allowed.unresettable = Pair { key, value }.toggle()?,
        }
        Ok(())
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
        assert_eq!((config.policy.name(), config.allowed.unresettable), ("shared", false));
        assert!(parse("Version = 1\nAllow-Unresettable = true").unwrap().allowed.unresettable);
        let config = parse("version = '1'\nmay-trap = 'On'\nPolicy = 'Single_Use'").unwrap();
        assert_eq!((config.policy.name(), config.may_trap), ("single-use", true));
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
            ("version = 2\nnew = 1", "reads version 1, not \"2\""),
            ("version = 1\npolcy = 'shared'", "polcy"),
            ("version = 1\npolicy = 3", "policy"),
            ("version = 1\npolicy = shared", "line 2: text needs quotes; write \"shared\""),
            ("version = 1\npolicy = 'sharde'", "did you mean"),
            ("version = 1\nlimits = '64M'", "line 2: write limits as a table"),
            ("version = 1\n[limits]\nmay_trap = true", "line 3"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(cause) && !error.contains('\n'), "{text}: {error}");
        }
    }
}
