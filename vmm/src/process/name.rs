//! Tenant names, which are also file names.

use std::fmt;
use std::str::FromStr;

const MAX_LENGTH: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantName(String);

impl TenantName {
    pub fn of_process(id: u32) -> Self {
        Self(format!("tenant-{id}"))
    }
}

/// FNV-1a. Users' names and NICs' addresses are made from it, so it must never change.
pub fn stable_hash(text: &str) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
}

impl FromStr for TenantName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        match starts_well && text.len() <= MAX_LENGTH && text.chars().all(allowed) {
            true => Ok(Self(text.into())),
            false => Err(format!(
                "use up to {MAX_LENGTH} letters, digits, '-', '_' and '.', and start with a letter or digit"
            )),
        }
    }
}

impl fmt::Display for TenantName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[test]
fn a_name_cannot_leave_the_runtime_folder() {
    assert!("web-1.eu_2".parse::<TenantName>().is_ok());
    for text in ["", "..", "a/b", "-x", "a b", &"x".repeat(65)] {
        assert!(text.parse::<TenantName>().is_err(), "{text}");
    }
}
