//! What binds a tenant whatever its policy says: the `[limits]` of the host and of its own file.

use std::fmt;

use crate::options::{self, OptionError, Pair, same_name};
use crate::{Definition, Key, OnFault, POLICIES, Policy, Settings};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub max_pinned: Option<u64>,
    /// The least severe that a policy may have.
    pub on_fault: OnFault,
    /// Those that the tenant may have, unless it may have any.
    pub policies: Option<Vec<&'static Definition>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct NotAllowed {
    policy: &'static str,
    allowed: Vec<&'static str>,
}

impl fmt::Display for NotAllowed {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "policies in [limits] does not allow {}; ", self.policy)?;
        match self.allowed.join(", ").as_str() {
            "" => write!(out, "the host and the tenant's file have to allow one together"),
            allowed => write!(out, "use one of: {allowed}"),
        }
    }
}

impl Limits {
    const KEYS: [&str; 3] = ["max_pinned", "on_fault", "policies"];

    /// Takes one line of the table. Only `policies` has several values.
    pub fn set(&mut self, typed: &str, values: &[String]) -> options::Result<()> {
        let key = Self::KEYS.into_iter().find(|key| same_name(typed, key));
        let key = key.ok_or_else(|| OptionError::unknown("limit", typed, &Self::KEYS))?;
        let as_setting = |setting| {
            let [value] = values else { return Err(OptionError::new("give one value")) };
            let mut settings = Settings::default();
            settings.set(setting, Pair { key, value: value.trim() }).map(|()| settings)
        };
        match key {
            "max_pinned" => self.max_pinned = as_setting(Key::MaxPinned)?.max_pinned,
            "on_fault" => self.on_fault = as_setting(Key::OnFault)?.on_fault,
            _ if values.is_empty() => return Err(OptionError::new("name at least one policy")),
            _ => {
                let names = values.iter().flat_map(|value| value.split(','));
                let named = names.map(Definition::named).collect::<Result<Vec<_>, _>>()?;
                self.policies =
                    Some(POLICIES.iter().copied().filter(|it| named.contains(it)).collect());
            }
        }
        Ok(())
    }

    /// The tighter of each.
    pub fn and(&self, other: &Self) -> Self {
        let by_both = POLICIES.iter().copied().filter(|it| self.allows(it) && other.allows(it));
        Self {
            max_pinned: self.max_pinned.into_iter().chain(other.max_pinned).min(),
            on_fault: self.on_fault.max(other.on_fault),
            policies: self.policies.as_ref().or(other.policies.as_ref()).map(|_| by_both.collect()),
        }
    }

    pub fn allows(&self, definition: &Definition) -> bool {
        self.policies.as_ref().is_none_or(|allowed| allowed.contains(&definition))
    }

    pub fn admit(&self, policy: &Policy) -> Result<(), NotAllowed> {
        match self.allows(policy.definition) {
            true => Ok(()),
            false => Err(NotAllowed {
                policy: policy.name(),
                allowed: self.policy_names().unwrap_or_default(),
            }),
        }
    }

    pub fn policy_names(&self) -> Option<Vec<&'static str>> {
        Some(self.policies.as_ref()?.iter().map(|it| it.name).collect())
    }

    pub fn on_fault_under(&self, policy: &Policy) -> OnFault {
        self.on_fault.max(policy.settings.on_fault)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(lines: &[(&str, &str)]) -> options::Result<Limits> {
        let mut limits = Limits::default();
        lines.iter().try_for_each(|(key, value)| limits.set(key, &[value.to_string()]))?;
        Ok(limits)
    }

    #[test]
    fn a_tenant_can_only_tighten_the_hosts() {
        let host =
            [("max_pinned", "64M"), ("on_fault", "quarantine"), ("policies", "Bounce,shared")];
        let looser = [("Max-Pinned", "1 GiB"), ("on_fault", "log")];
        let tighter = [("max_pinned", "8M"), ("on_fault", "stop"), ("policies", "shared,software")];
        let host = limits(&host).unwrap();
        assert_eq!(host.and(&limits(&looser).unwrap()), host);
        let both = host.and(&limits(&tighter).unwrap());
        assert_eq!((both.max_pinned, both.on_fault), (Some(8 << 20), OnFault::Stop));
        let refusal = both.admit(&Policy::default()).unwrap_err().to_string();
        assert_eq!(refusal, "policies in [limits] does not allow bounce; use one of: shared");
    }

    #[test]
    fn mistakes_name_their_fix() {
        for (line, fix) in [
            (("max_pined", "1G"), r#"did you mean "max_pinned""#),
            (("max_pinned", "64"), "with its unit"),
            (("policies", "bounce,cap=4"), "unknown policy"),
        ] {
            let error = limits(&[line]).unwrap_err().to_string();
            assert!(error.contains(fix), "{error}");
        }
    }
}
