//! A list of `key=value`, from a flag or from an object of cloud-hypervisor's JSON.

use std::fmt;

use ringfence_policies::options::{self, OptionError, Pair};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    key: String,
    value: String,
    /// The entry with its quotes, so that cloud-hypervisor gets it as it was written.
    written: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyValues(Vec<Entry>);

/// Returns `None` for a value that says nothing.
fn json_as_text(value: &Value) -> Option<String> {
    let quoted = |item| format!("\"{}\"", json_as_text(item).unwrap_or_default().replace('"', ""));
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) if items.is_empty() => None,
        Value::Array(items) => {
            Some(format!("[{}]", Vec::from_iter(items.iter().map(quoted)).join(",")))
        }
        other => Some(other.to_string()),
    }
}

impl KeyValues {
    pub fn parse(text: &str) -> options::Result<Self> {
        let entry = |(pair, written): (Pair, &str)| Entry {
            key: pair.key.into(),
            value: pair.value.into(),
            written: written.into(),
        };
        Ok(Self(options::pairs(text)?.into_iter().zip(options::split(text)?).map(entry).collect()))
    }

    pub fn from_json(object: &Value) -> options::Result<Self> {
        let fields = object.as_object().ok_or(OptionError::new("give a JSON object"))?;
        let entries =
            fields.iter().filter_map(|(key, it)| Some(Entry::new(key, &json_as_text(it)?)));
        Ok(Self(entries.collect()))
    }

    /// A mode without a value, such as `tty`.
    pub fn word(word: &str) -> Self {
        Self(vec![Entry { key: word.into(), value: String::new(), written: word.into() }])
    }

    pub fn pairs(&self) -> impl Iterator<Item = Pair<'_>> {
        self.0.iter().map(|entry| Pair { key: &entry.key, value: &entry.value })
    }

    pub fn get(&self, key: &str) -> Option<Pair<'_>> {
        self.pairs().find(|pair| pair.key == key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key).map(|pair| pair.value)
    }

    /// Parses the value of this key, if there is one.
    pub fn read<'a, T>(
        &'a self,
        key: &str,
        parse: impl FnOnce(&Pair<'a>) -> options::Result<T>,
    ) -> options::Result<Option<T>> {
        self.get(key).as_ref().map(parse).transpose()
    }

    pub fn toggle(&self, key: &str, default: bool) -> options::Result<bool> {
        Ok(self.read(key, Pair::toggle)?.unwrap_or(default))
    }

    /// Whether the key is on. cloud-hypervisor itself refuses a value that is neither on nor off.
    pub fn is_on(&self, key: &str) -> bool {
        self.toggle(key, false) == Ok(true)
    }

    /// The items of a value in brackets.
    pub fn list(&self, key: &str) -> Vec<&str> {
        let items = options::split(self.text(key).unwrap_or_default().trim_matches(['[', ']']));
        items.unwrap_or_default().into_iter().map(|item| item.trim_matches('"')).collect()
    }

    /// The slot that the list names on the first PCI segment. Slot 0 belongs to the host bridge.
    pub fn slot(&self) -> options::Result<Option<u8>> {
        let slot = self.read("pci_device_id", |pair| pair.number(1..=31))?;
        Ok(slot.filter(|_| self.text("pci_segment").is_none_or(|it| it == "0")).map(|it| it as u8))
    }

    pub fn refuse_other_keys(&self, known: &[&str]) -> options::Result<()> {
        let other = self.pairs().find(|pair| !known.contains(&pair.key));
        other.map_or(Ok(()), |pair| Err(OptionError::unknown("key", pair.key, known)))
    }

    pub fn without(mut self, keys: &[&str]) -> Self {
        self.0.retain(|entry| !keys.contains(&&*entry.key));
        self
    }

    pub fn only(mut self, keys: &[&str]) -> Self {
        self.0.retain(|entry| keys.contains(&&*entry.key));
        self
    }

    /// Puts the key at the end, in place of any earlier value.
    pub fn with(self, key: &str, value: &str) -> Self {
        let mut list = self.without(&[key]);
        list.0.push(Entry::new(key, value));
        list
    }

    /// The same for a list of numbers, which cloud-hypervisor takes only without quotes.
    pub fn with_numbers(self, key: &str, numbers: &[u16]) -> Self {
        self.with_list(key, format!("{numbers:?}").replace(' ', ""))
    }

    /// The same for a value that is in brackets already.
    pub fn with_list(self, key: &str, value: String) -> Self {
        let mut list = self.without(&[key]);
        list.0.push(Entry { key: key.into(), written: format!("{key}={value}"), value });
        list
    }
}

impl Entry {
    fn new(key: &str, value: &str) -> Self {
        let quote = if value.contains([',', '[', ']']) { "\"" } else { "" };
        Self {
            key: key.into(),
            value: value.into(),
            written: format!("{key}={quote}{value}{quote}"),
        }
    }
}

impl fmt::Display for KeyValues {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&Vec::from_iter(self.0.iter().map(|entry| &*entry.written)).join(","))
    }
}

#[test]
fn a_flag_and_the_same_json_read_alike_and_a_flag_keeps_its_spelling() {
    let text = r#"path="a,b",readonly=on,oem_strings=[x,"y,z"],pci_device_id=4"#;
    let json = serde_json::json!({
        "path": "a,b", "readonly": true, "oem_strings": ["x", "y,z"], "pci_device_id": 4, "id": null,
    });
    for list in [KeyValues::parse(text).unwrap(), KeyValues::from_json(&json).unwrap()] {
        assert_eq!((list.text("path"), list.slot()), (Some("a,b"), Ok(Some(4))));
        assert!(list.is_on("readonly") && !list.has("id"));
        assert_eq!(list.list("oem_strings"), ["x", "y,z"]);
    }
    assert_eq!(KeyValues::parse(text).unwrap().to_string(), text);
}
