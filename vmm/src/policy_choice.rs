//! Which policy a tenant gets: that of `--policy`, else its own, else the host's.
//! The limits hold whoever chooses.

use anyhow::Context;
use ringfence_policies::{Limits, Policy};

use crate::host_config::HostConfig;

/// Fleet engines let a tenant add words to its kernel command line, but not to ours.
const OVERRIDE: &str = "ringfence.policy=";

#[derive(Clone)]
pub struct PolicyChoice {
    flag: Option<Policy>,
    host: Policy,
    limits: Limits,
}

/// What a tenant starts under.
#[derive(Default)]
pub struct Terms {
    pub policy: Policy,
    pub limits: Limits,
}

impl PolicyChoice {
    /// `own_limits` are those of the tenant's file.
    pub fn new(flag: Option<&str>, own_limits: &Limits, host: &HostConfig) -> anyhow::Result<Self> {
        let flag = flag.map(str::parse).transpose().context("--policy")?;
        Ok(Self { flag, host: host.policy.clone(), limits: host.limits.and(own_limits) })
    }

    pub fn insist_on(&mut self, policy: Policy) {
        self.flag = Some(policy);
    }

    /// `words` are the tenant's kernel command line and OEM strings. The last override counts.
    pub fn for_tenant(&self, words: &str) -> anyhow::Result<Terms> {
        let own = words.split_whitespace().rev().find_map(|word| word.strip_prefix(OVERRIDE));
        let policy = match (&self.flag, own) {
            (None, Some(own)) => own.trim_matches('"').parse().context(OVERRIDE)?,
            (flag, _) => flag.as_ref().unwrap_or(&self.host).clone(),
        };
        self.limits.admit(&policy)?;
        Ok(Terms { policy, limits: self.limits.clone() })
    }
}

#[test]
fn the_flag_beats_the_tenant_which_beats_the_host_and_the_limits_bind_all() {
    let mut host = HostConfig { policy: "shared".parse().unwrap(), ..Default::default() };
    host.limits.set("policies", &["shared,single-use,bounce".into()]).unwrap();
    let chosen = |flag, words| {
        let terms = PolicyChoice::new(flag, &Limits::default(), &host).unwrap().for_tenant(words);
        terms.map_or_else(|error| error.to_string(), |terms| terms.policy.to_string())
    };
    let own = "quiet ringfence.policy=single-use,batch=4 ro";
    assert_eq!(chosen(None, "quiet"), "shared");
    assert_eq!(chosen(None, own), "single-use,batch=4");
    assert_eq!(chosen(Some("bounce"), own), "bounce");
    assert_eq!(chosen(None, "ringfence.policy=nonsense"), OVERRIDE);
    for refusal in [chosen(Some("direct-map"), ""), chosen(None, "ringfence.policy=direct-map")] {
        assert!(refusal.contains("[limits] does not allow direct-map"), "{refusal}");
    }
}
