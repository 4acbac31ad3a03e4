//! Any bytes as a tenant's file, and as the host's.

use std::path::Path;

use ringfence_policies::Policy;

use super::TenantFile;
use super::save::replace_policy;
use crate::config_text::Text;
use crate::embedded;
use crate::host_config::HostConfig;

fn parse(bytes: &[u8]) -> anyhow::Result<TenantFile> {
    TenantFile::parse(&Text::decode(bytes)?, Path::new("/tenants"))
}

pub fn tenant_file(bytes: &[u8]) {
    let Ok(text) = Text::decode(bytes) else { return };
    assert_eq!(text.to_bytes(), bytes);
    let _ = HostConfig::parse(&text);
    let Ok(file) = parse(bytes) else { return };
    let _ = embedded::Config::parse(&file.machine);
    if let Some(policy) = &file.policy {
        assert_eq!(policy.parse::<Policy>().unwrap().to_string(), *policy);
    }

    // Saving a policy changes that, and nothing else.
    let policy = "bounce,cap=64";
    let saved = parse(&replace_policy(text, &policy.parse().unwrap()).unwrap()).unwrap();
    assert_eq!(saved.policy.as_deref(), Some(policy));
    let rest = |it: TenantFile| {
        (it.name, it.devices, it.machine.cmdline, it.machine.disk, it.labels.len())
    };
    assert!(rest(saved) == rest(file));
}
