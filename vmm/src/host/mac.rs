//! Ethernet addresses.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::process::stable_hash;

/// The bits of the first byte that mark a group's address, and one that no vendor has assigned.
const MULTICAST: u8 = 1;
const LOCAL: u8 = 2;

/// All zeros, the default, stands for no address.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Reads an address that a NIC can have, with colons, hyphens, dots or nothing between its digits.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.replace([':', '-', '.'], "");
        let is_whole = digits.len() == 12 && digits.bytes().all(|it| it.is_ascii_hexdigit());
        let [_, _, bytes @ ..] = u64::from_str_radix(&digits, 16).ok()?.to_be_bytes();
        Some(Self(bytes)).filter(|it| is_whole && bytes[0] & MULTICAST == 0 && it.is_set())
    }

    /// A local address that is always the same for this text.
    pub fn derived_from(text: &str) -> Self {
        let [mut bytes @ .., _, _] = stable_hash(text).to_le_bytes();
        bytes[0] = bytes[0] & !MULTICAST | LOCAL;
        Self(bytes)
    }

    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

#[test]
fn an_address_is_read_in_each_usual_spelling() {
    for text in ["02:00:00:0a:00:42", "02-00-00-0A-00-42", "0200.000a.0042", "0200000A0042"] {
        assert_eq!(Mac::parse(text).unwrap().to_string(), "02:00:00:0a:00:42");
    }
    for text in ["", "02:00:00:00:42", "01:00:5e:00:00:01", "000000000000", "+20000000042"] {
        assert_eq!(Mac::parse(text), None, "{text}");
    }
    let derived = Mac::derived_from("a");
    assert_eq!(
        (Mac::parse(&derived.to_string()), derived.0),
        (Some(derived), [0x8e, 0xec, 1, 0x86, 0x4c, 0xdc])
    );
}
