//! Labels, by which an operator picks tenants.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde_json::{Value, json};

use super::key::{Count, Holder};
use crate::process::TenantName;

/// The longest name of a Kubernetes pod.
const MAX_VALUE: usize = 253;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Label {
    pub key: String,
    pub value: String,
}

/// A mark is, for example, an accent that combines with its letter. Joiners and variation selectors are invisible, and do not count.
fn is_mark(c: char) -> bool {
    unicode_ident::is_xid_continue(c)
        && !matches!(c as u32, 0x34f | 0x180b..=0x180f | 0x200c | 0x200d | 0xfe00..=0xfe0f | 0xe0000..)
}

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("write it as key=value")?;
        key.parse::<TenantName>().map_err(|fix| format!("for the key, {fix}"))?;
        // Neither a control character nor an invisible one can then reach a terminal.
        let is_plain =
            |c: char| c.is_alphanumeric() || c.is_ascii_graphic() || c == ' ' || is_mark(c);
        match value.chars().all(is_plain) && value.chars().count() <= MAX_VALUE {
            true => Ok(Self { key: key.into(), value: value.into() }),
            false => Err(format!(
                "for the value, use up to {MAX_VALUE} letters, digits, spaces and ASCII signs"
            )),
        }
    }
}

impl Holder for Labels {
    type Item = Label;
    const COUNT: Count = Count::Repeated;

    fn add(&mut self, label: Label) {
        self.insert(label.key, label.value);
    }

    fn is_set(&self) -> bool {
        !self.is_empty()
    }

    fn to_json(&self) -> Value {
        json!(self)
    }

    /// Labels add up. A flag replaces only the label with the same key.
    fn fill_in(&mut self, mut from_file: Self) {
        from_file.append(self);
        *self = from_file;
    }
}

#[test]
fn a_label_is_plain_text() {
    assert_eq!("site=Zürich \"b\"=2".parse::<Label>().unwrap().value, "Zürich \"b\"=2");
    for text in ["site=Zu\u{308}rich", "site=मुम्बई", "site=เชียงใหม่"]
    {
        assert!(text.parse::<Label>().is_ok(), "{text:?}");
    }
    for text in ["a=b\u{200d}", "site", "=x", "a b=c", "a=\x1b[2J", "a=b\nc", "a=\u{202e}b"] {
        assert!(text.parse::<Label>().is_err(), "{text:?}");
    }
}
