//! Feeds any bytes to the readers of a tenant's file and of the host's.

use std::path::Path;

use ringfence_policies::Policy;

use super::spec::KEYS;
use super::tenant_file::save::replace_policy;
use super::toml_text::Text;
use super::{HostConfig, Shape, TenantSpec, flag, tenant_file};

fn parse(bytes: &[u8]) -> anyhow::Result<TenantSpec> {
    tenant_file::parse(&Text::decode(bytes)?, Path::new("/tenants"))
}

pub fn tenant_file(bytes: &[u8]) {
    let Ok(text) = Text::decode(bytes) else { return };
    assert_eq!(text.to_bytes(), bytes);
    let _ = HostConfig::parse(&text);
    let Ok(spec) = parse(bytes) else { return };
    let mut adopted = spec.clone();
    let _ = adopted.adopt_engine_flags().and_then(|()| Shape::of(&adopted));
    if let Some(policy) = spec.policy.as_ref().map(Policy::to_string) {
        assert_eq!(policy.parse::<Policy>().unwrap().to_string(), policy);
    }

    // Saving a policy changes that key and no other.
    let policy = "bounce,cap=64";
    let saved = parse(&replace_policy(text, &policy.parse().unwrap()).unwrap()).unwrap();
    for key in KEYS {
        let expected = if key.flag == flag::POLICY { policy.into() } else { (key.to_json)(&spec) };
        assert_eq!((key.to_json)(&saved), expected);
    }
}
