//! The parsers of simple values, which keys and commands share.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::anyhow;
use ringfence_backend::vfio::Backend;
use ringfence_policies::Policy;
use ringfence_policies::options::{self, OptionError, Pair, format_duration, format_size};

use super::key::{Show, Typed};
use super::{KeyValues, spelling};
use crate::process::TenantName;

/// The systemd units allow a stop two minutes more than this.
pub const MAX_STOP_TIMEOUT: Duration = Duration::from_secs(3600);
pub const MAX_TRIAL: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum EngineName {
    #[default]
    Embedded,
    CloudHypervisor,
    /// A VMM that someone else starts, for `ringfence serve`.
    External,
}

impl EngineName {
    pub fn name(self) -> &'static str {
        match self {
            Self::Embedded => "embedded",
            Self::CloudHypervisor => "cloud-hypervisor",
            Self::External => "external",
        }
    }
}

pub(super) fn engine(typed: Typed) -> anyhow::Result<EngineName> {
    let choices = [EngineName::Embedded, EngineName::CloudHypervisor].map(|it| (it.name(), it));
    Ok(Pair { key: typed.key, value: typed.text()? }.choice(&choices)?)
}

pub(super) fn switch(typed: Typed) -> anyhow::Result<bool> {
    Ok(Pair { key: typed.key, value: typed.text()? }.toggle()?)
}

pub(super) fn word(typed: Typed) -> anyhow::Result<OsString> {
    Ok(typed.word.into())
}

/// A console's mode, such as `tty` or `file=log`.
pub(super) fn mode(typed: Typed) -> anyhow::Result<KeyValues> {
    typed.key_values("")
}

pub(super) fn on_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

/// A list of `key=value` that cloud-hypervisor reads.
pub(super) fn passed_on(first_key: &'static str) -> impl Fn(Typed) -> anyhow::Result<KeyValues> {
    move |typed| typed.key_values(if typed.word.is_empty() { "" } else { first_key })
}

/// A tenant file's path starts from that file's folder. A flag's value stays as it is.
pub(super) fn api_socket(typed: Typed) -> anyhow::Result<String> {
    Ok(match typed.folder.as_os_str().is_empty() {
        true => typed.text()?.into(),
        false => typed.key_values("path")?.to_string(),
    })
}

pub(super) fn parsed<T: FromStr<Err: Display>>(typed: Typed) -> anyhow::Result<T> {
    read_with(T::from_str)(typed)
}

pub(super) fn read_with<T, E: Display>(
    read: impl Fn(&str) -> Result<T, E>,
) -> impl Fn(Typed) -> anyhow::Result<T> {
    move |typed| read(typed.text()?).map_err(|error| anyhow!("{error}"))
}

/// A value that is a list of `key=value`, in which the first key may be left out.
pub(super) fn keyed<T: TryFrom<KeyValues, Error = OptionError>>(
    first_key: &'static str,
) -> impl Fn(Typed) -> anyhow::Result<T> {
    move |typed| Ok(typed.key_values(first_key)?.try_into()?)
}

pub fn host_iommu(value: &str) -> options::Result<Backend> {
    Pair { key: "host_iommu", value }.choice(&Backend::ALL)
}

pub(super) fn vcpus(value: &str) -> options::Result<u16> {
    Ok(Pair { key: "vcpus", value }.number(1..=u16::MAX.into())? as u16)
}

/// A bare number is seconds, as it is for systemd.
fn time(key: &str, text: &str, range: RangeInclusive<Duration>) -> options::Result<Duration> {
    let value = if text.parse::<u32>().is_ok() { &format!("{text}s") } else { text };
    Pair { key, value }.duration(range)
}

pub fn stop_timeout(text: &str) -> options::Result<Duration> {
    time("stop_timeout", text, Duration::ZERO..=MAX_STOP_TIMEOUT)
}

pub fn run_timeout(text: &str) -> options::Result<Duration> {
    time("timeout", text, Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600))
}

/// The time for which a command watches a tenant or tries a policy.
pub fn span(text: &str) -> options::Result<Duration> {
    time("for", text, Duration::from_secs(1)..=MAX_TRIAL)
}

pub fn memory_size(text: &str) -> anyhow::Result<u64> {
    spelling::bytes("size", text.trim())
}

macro_rules! show {
    ($($kind:ty: $show:expr;)*) => {$(
        impl Show for $kind {
            fn show(&self) -> String {
                $show(self)
            }
        }
    )*};
}

show! {
    String: ToString::to_string;
    TenantName: ToString::to_string;
    Policy: ToString::to_string;
    KeyValues: ToString::to_string;
    u16: ToString::to_string;
    u64: |bytes: &u64| format_size(*bytes);
    Duration: |time: &Duration| format_duration(*time);
    PathBuf: |path: &PathBuf| path.display().to_string();
    EngineName: |engine: &EngineName| engine.name().into();
    Backend: |backend: &Backend| backend.name().into();
}
