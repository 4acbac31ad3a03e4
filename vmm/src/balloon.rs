//! A tenant's balloon, in cloud-hypervisor's words. ringfence's own device and frontend provide it.

use anyhow::{Context, ensure};
use ringfence_backend::iommu::BalloonConfig;
use ringfence_policies::options::{self, OptionError};
use serde_json::Value;

pub const SERVER_MAY_PIN: &str = "a vhost-user server has the guest's RAM, and may have pinned it for hardware; if it drives none, launch with --balloon size=0,unpinned=on";

const KEYS: [&str; 4] = ["size", "free_page_reporting", "deflate_on_oom", "unpinned"];
/// These place cloud-hypervisor's balloon on its bus, where ours has no function of its own.
const PLACEMENT: [&str; 4] = ["id", "iommu", "pci_segment", "pci_device_id"];

/// The value of `--balloon`.
pub fn parse(text: &str) -> options::Result<BalloonConfig> {
    let mut balloon = BalloonConfig::default();
    for pair in options::pairs(text)? {
        match pair.key {
            "size" => balloon.size = pair.size()?,
            "free_page_reporting" => balloon.free_page_reporting = pair.toggle()?,
            "deflate_on_oom" => balloon.deflate_on_oom = pair.toggle()?,
            "unpinned" => balloon.unpinned = pair.toggle()?,
            key if PLACEMENT.contains(&key) => {}
            key => return Err(OptionError::unknown("key", key, &KEYS)),
        }
    }
    Ok(balloon)
}

/// The `balloon` of `vm.create`.
pub fn from_json(balloon: &Value) -> anyhow::Result<BalloonConfig> {
    let size = balloon["size"].as_u64().context("a balloon needs its size, in bytes")?;
    let toggle = |key| {
        ensure!(balloon[key].is_null() || balloon[key].is_boolean(), "{key} must be true or false");
        Ok(balloon[key] == true)
    };
    Ok(BalloonConfig {
        size,
        free_page_reporting: toggle(KEYS[1])?,
        deflate_on_oom: toggle(KEYS[2])?,
        unpinned: toggle(KEYS[3])?,
    })
}

#[test]
fn the_flag_and_the_api_say_the_same() {
    let wanted = BalloonConfig { size: 1 << 30, free_page_reporting: true, ..Default::default() };
    assert_eq!(parse("size=1G,free_page_reporting=on").unwrap(), wanted);
    let json = serde_json::json!({ "size": 1 << 30, "free_page_reporting": true });
    assert_eq!(from_json(&json).unwrap(), wanted);
    assert!(parse("free_page_report=on").unwrap_err().to_string().contains("free_page_reporting"));
    assert!(from_json(&serde_json::json!({ "size": -1 })).is_err());
}
