//! The flags that ringfence passes on to cloud-hypervisor. Their values are parsed here, because
//! some name disks, devices or memory that the checks have to see.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::Context;
use ringfence_policies::options;
use serde_json::Value;

use super::KeyValues;
use super::key::{Count, Holder};

/// The values of these flags are no lists of `key=value`.
const TAKE_ANY_TEXT: [&str; 3] = ["--igvm", "--log-file", "--host-data"];

#[derive(Clone)]
struct FlagValue {
    text: OsString,
    keys: options::Result<KeyValues>,
}

#[derive(Clone, Default)]
struct EngineFlag {
    name: String,
    values: Vec<FlagValue>,
    /// The first value was joined to the name by `=`. It has to stay so: it may start with a hyphen.
    is_joined: bool,
}

#[derive(Clone, Default)]
pub struct EngineFlags(Vec<EngineFlag>);

/// Returns `name` for `--name` and for `--name=value`.
pub fn long_name(argument: &OsString) -> Option<&str> {
    let name = argument.as_bytes().strip_prefix(b"--")?.split(|byte| *byte == b'=').next()?;
    std::str::from_utf8(name).ok()
}

impl FlagValue {
    fn of_text(text: &OsStr) -> Self {
        Self { text: text.into(), keys: KeyValues::parse(&text.to_string_lossy()) }
    }

    fn of_keys(keys: KeyValues) -> Self {
        Self { text: keys.to_string().into(), keys: Ok(keys) }
    }
}

impl EngineFlag {
    fn words(&self) -> Vec<OsString> {
        let mut words = Vec::from_iter(self.values.iter().map(|value| value.text.clone()));
        match words.first_mut().filter(|_| self.is_joined) {
            Some(first) => *first = [self.name.as_ref(), &**first].join("=".as_ref()),
            None if self.name.is_empty() => {}
            None => words.insert(0, (&self.name).into()),
        }
        words
    }
}

impl EngineFlags {
    pub fn words(&self) -> Vec<OsString> {
        self.0.iter().flat_map(EngineFlag::words).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|flag| &*flag.name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.names().any(|given| given == name)
    }

    /// Each value of this flag, as it was typed.
    pub fn texts(&self, name: &str) -> impl Iterator<Item = &OsStr> {
        let flags = self.0.iter().filter(move |flag| flag.name == name);
        flags.flat_map(|flag| &flag.values).map(|value| &*value.text)
    }

    /// Each value of every flag, with that flag's name.
    pub fn all_values(&self) -> impl Iterator<Item = (&str, &KeyValues)> {
        self.0.iter().filter(|flag| !TAKE_ANY_TEXT.contains(&&*flag.name)).flat_map(|flag| {
            flag.values.iter().flat_map(|value| &value.keys).map(|keys| (&*flag.name, keys))
        })
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &KeyValues> {
        self.all_values().filter(move |(given, _)| *given == name).map(|(_, keys)| keys)
    }

    /// Refuses a value that ringfence cannot read. cloud-hypervisor might accept it, unchecked.
    pub(super) fn check_are_readable(&self) -> anyhow::Result<()> {
        for flag in self.0.iter().filter(|flag| !TAKE_ANY_TEXT.contains(&&*flag.name)) {
            let mut errors = flag.values.iter().filter_map(|value| value.keys.clone().err());
            errors.next().map_or(Ok(()), Err).with_context(|| flag.name.clone())?;
        }
        Ok(())
    }

    pub fn push(&mut self, name: &str, value: Option<KeyValues>) {
        let values = Vec::from_iter(value.map(FlagValue::of_keys));
        self.0.push(EngineFlag { name: name.into(), values, is_joined: true });
    }

    pub fn push_text(&mut self, name: &str, text: impl AsRef<OsStr>) {
        let values = vec![FlagValue::of_text(text.as_ref())];
        self.0.push(EngineFlag { name: name.into(), values, is_joined: true });
    }

    /// Removes a flag. Returns its values, or `None` if it was not given.
    pub fn take(&mut self, name: &str) -> Option<Vec<OsString>> {
        let texts = self.has(name).then(|| self.texts(name).map(Into::into).collect());
        self.0.retain(|flag| flag.name != name);
        texts
    }

    /// Replaces each value by what `change` makes of it and its flag's name. A value that stays
    /// the same keeps its spelling.
    pub fn change_values(&mut self, mut change: impl FnMut(&str, KeyValues) -> KeyValues) {
        for flag in self.0.iter_mut().filter(|flag| !TAKE_ANY_TEXT.contains(&&*flag.name)) {
            for value in &mut flag.values {
                let changed = value.keys.clone().map(|keys| change(&flag.name, keys));
                if let Some(keys) = changed.ok().filter(|it| value.keys.as_ref() != Ok(it)) {
                    *value = FlagValue::of_keys(keys);
                }
            }
        }
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

impl Holder for EngineFlags {
    type Item = OsString;
    const COUNT: Count = Count::List;

    fn add(&mut self, word: OsString) {
        // A kernel's command line is the one value that may start with a hyphen.
        let is_cmdline =
            self.0.last().is_some_and(|it| it.name == "--cmdline" && it.values.is_empty());
        if word.as_bytes().starts_with(b"-") && !is_cmdline {
            let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().unwrap_or_default().to_string_lossy().into();
            let values = Vec::from_iter(parts.map(FlagValue::of_text));
            self.0.push(EngineFlag { name, is_joined: !values.is_empty(), values });
        } else if let Some(flag) = self.0.last_mut() {
            flag.values.push(FlagValue::of_text(&word));
        } else {
            self.0
                .push(EngineFlag { values: vec![FlagValue::of_text(&word)], ..Default::default() });
        }
    }

    fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    fn to_json(&self) -> Value {
        self.words().iter().map(|word| word.to_string_lossy()).collect()
    }
}

impl<T: Into<OsString>> FromIterator<T> for EngineFlags {
    fn from_iter<I: IntoIterator<Item = T>>(words: I) -> Self {
        let mut flags = Self::default();
        words.into_iter().for_each(|word| flags.add(word.into()));
        flags
    }
}

#[test]
fn words_come_out_as_they_went_in_and_an_unreadable_value_is_refused() {
    let words = ["stray", "-v", "--net", "a=1 , b=2", "c", "--rng=--device=x", "--cmdline", "--x"];
    let flags = EngineFlags::from_iter(words);
    assert_eq!(flags.words(), words);
    assert_eq!(Vec::from_iter(flags.names()), ["", "-v", "--net", "--rng", "--cmdline"]);
    flags.check_are_readable().unwrap();
    EngineFlags::from_iter(["--igvm", "a[b"]).check_are_readable().unwrap();
    let twice = EngineFlags::from_iter(["--vdpa", "path=/v,iommu=off,iommu=on"]);
    assert!(twice.check_are_readable().is_err());
}
