//! Which policy a tenant gets: that of `--policy`, else its own, else the host's.
//! The limits hold whoever chooses.

use anyhow::Context;
use ringfence_policies::{Limits, Policy};

use super::{TenantSpec, flag};

/// Fleet engines let a tenant add words to its kernel's command line, but not to ringfence's.
const OVERRIDE: &str = "ringfence.policy=";

/// The policy and the limits that a tenant starts under.
#[derive(Clone, Default)]
pub struct Terms {
    pub policy: Policy,
    pub limits: Limits,
}

impl Terms {
    /// `words` are the tenant's kernel command line and OEM strings. The last override counts.
    pub(super) fn of(spec: &TenantSpec, words: &str) -> anyhow::Result<Self> {
        let own = words.split_whitespace().rev().find_map(|word| word.strip_prefix(OVERRIDE));
        let policy = match (&spec.policy, own) {
            (None, Some(own)) => own.trim_matches('"').parse().context(OVERRIDE)?,
            (given, _) => given.as_ref().unwrap_or(&spec.host.policy).clone(),
        };
        match spec.limits.admit(&policy) {
            Err(error) if spec.policy.is_some() => Err(error).context(flag::POLICY),
            admitted => Ok(admitted.map(|()| Self { policy, limits: spec.limits.clone() })?),
        }
    }
}

#[test]
fn the_flag_beats_the_tenant_which_beats_the_host_and_the_limits_bind_all() {
    let mut host = super::HostConfig { policy: "shared".parse().unwrap(), ..Default::default() };
    host.limits.set("policies", &["shared,single-use,bounce".into()]).unwrap();
    let chosen = |flag: &str, words| {
        let mut spec = TenantSpec { policy: flag.parse().ok(), ..Default::default() };
        spec.add_host(host.clone());
        Terms::of(&spec, words)
            .map_or_else(|error| format!("{error:#}"), |it| it.policy.to_string())
    };
    let own = "quiet ringfence.policy=single-use,batch=4 ro";
    assert_eq!(chosen("", "quiet"), "shared");
    assert_eq!(chosen("", own), "single-use,batch=4");
    assert_eq!(chosen("bounce", own), "bounce");
    assert!(chosen("", "ringfence.policy=nonsense").starts_with(OVERRIDE));
    for refusal in [chosen("direct-map", ""), chosen("", "ringfence.policy=direct-map")] {
        assert!(refusal.contains("[limits] does not allow direct-map"), "{refusal}");
    }
}
