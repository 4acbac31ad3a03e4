//! Which policy a tenant gets: that of `--policy`, else its own, else the host's.

use anyhow::Context;
use ringfence_policies::Policy;

use crate::host_config::HostConfig;

/// Fleet engines let a tenant add words to its kernel command line, but not to ours.
const OVERRIDE: &str = "ringfence.policy=";

#[derive(Clone)]
pub struct PolicyChoice {
    flag: Option<Policy>,
    host: Policy,
}

impl PolicyChoice {
    pub fn new(flag: Option<&str>, host: &HostConfig) -> anyhow::Result<Self> {
        let flag = flag.map(str::parse).transpose().context("--policy")?;
        Ok(Self { flag, host: host.policy.clone() })
    }

    pub fn insist_on(&mut self, policy: Policy) {
        self.flag = Some(policy);
    }

    /// `words` are the tenant's kernel command line and OEM strings. The last override counts.
    pub fn for_tenant(&self, words: &str) -> anyhow::Result<Policy> {
        let own = words.split_whitespace().rev().find_map(|word| word.strip_prefix(OVERRIDE));
        match (&self.flag, own) {
            (None, Some(own)) => own.trim_matches('"').parse().context(OVERRIDE),
            (flag, _) => Ok(flag.as_ref().unwrap_or(&self.host).clone()),
        }
    }
}

#[test]
fn the_flag_beats_the_tenant_which_beats_the_host() {
    let host = HostConfig { policy: "shared".parse().unwrap(), ..Default::default() };
    let chosen = |flag, words| PolicyChoice::new(flag, &host).unwrap().for_tenant(words);
    let own = "quiet ringfence.policy=single-use,batch=4 ro";
    assert_eq!(chosen(None, "quiet").unwrap().name(), "shared");
    assert_eq!(chosen(None, own).unwrap().to_string(), "single-use,batch=4");
    assert_eq!(chosen(Some("direct-map"), own).unwrap().name(), "direct-map");
    assert!(chosen(None, "ringfence.policy=nonsense").is_err());
}
