//! A machine's settings as people type them, in the spelling that cloud-hypervisor needs.

use std::path::Path;

use anyhow::ensure;
use ringfence_policies::options::{self, Pair, format_size};

/// A bare number below this was meant as megabytes.
const SMALLEST_RAM: u64 = 4 << 20;

pub fn bytes(key: &str, value: &str) -> anyhow::Result<u64> {
    let bytes = Pair { key, value }.size()?;
    let lacks_unit = value.parse::<u64>().is_ok() && (1..SMALLEST_RAM).contains(&bytes);
    ensure!(
        key != "size" || !lacks_unit,
        "{value} would be bytes; write its unit, as in \"{value}M\""
    );
    Ok(bytes)
}

fn size(key: &str, value: &str) -> anyhow::Result<String> {
    let bytes = bytes(key, value)?;
    // cloud-hypervisor knows no larger unit.
    Ok(if bytes > 0 && bytes % (1 << 30) == 0 {
        format!("{}G", bytes >> 30)
    } else {
        format_size(bytes)
    })
}

/// Gives a bare first value its key, and puts relative paths in `folder`.
pub fn spelt_out(text: &str, first_key: &str, folder: &Path) -> anyhow::Result<String> {
    let mut parts = Vec::new();
    for (index, part) in options::split(text)?.into_iter().enumerate() {
        let bare = (index == 0 && !first_key.is_empty()).then_some((first_key, part));
        let Some((key, value)) = part.split_once('=').or(bare) else {
            parts.push(part.to_lowercase());
            continue;
        };
        let (key, value) = (key.trim().to_lowercase().replace('-', "_"), value.trim());
        let value = match &*key {
            "size" | "hugepage_size" | "hotplug_size" => size(&key, value.trim_matches('"'))?,
            "path" | "file" | "socket" if !value.is_empty() => {
                let path = folder.join(value.trim_matches('"')).display().to_string();
                if path.contains([',', '[', ']']) { format!("\"{path}\"") } else { path }
            }
            _ => value.into(),
        };
        parts.push(format!("{key}={value}"));
    }
    Ok(parts.join(","))
}

#[test]
fn sizes_come_out_as_cloud_hypervisor_reads_them() {
    let memory =
        |text| spelt_out(text, "size", "".as_ref()).unwrap_or_else(|error| error.to_string());
    assert_eq!(
        ["1.5G", "2Gi", "1T", "0"].map(memory),
        ["size=1536M", "size=2G", "size=1024G", "size=0"]
    );
    assert!(memory("2048").ends_with("as in \"2048M\""));
}
