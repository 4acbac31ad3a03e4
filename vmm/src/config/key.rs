//! What a key of a tenant is. `spec.rs` declares each key once, and the flags, `--help`, the tenant
//! file and `--check` are all derived from that declaration.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;

use super::{Author, KeyValues, TenantSpec, spelling};

/// A key's name on the command line. As the context of an error it marks the key that is at fault,
/// and [`super::spec::Origins`] then adds the file and the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flag(pub &'static str);

impl fmt::Display for Flag {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

bitflags::bitflags! {
    /// Where a key may be given.
    #[derive(Clone, Copy)]
    pub struct Places: u8 {
        /// The key is a flag of `ringfence run`.
        const RUN = 1;
        /// The key is a flag of `ringfence serve`.
        const SERVE = 2;
        /// A tenant file may have the key, and `--check` shows it.
        const FILE = 4;
        /// cloud-hypervisor has the same flag, so the key may also be among `engine_flags`.
        const VMM = 8;
        /// A bad value on the command line is a usage error, with exit code 2.
        const USAGE = 16;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Count {
    /// The flag takes no value.
    Switch,
    One,
    /// The flag takes several values, and may be repeated.
    List,
    /// The flag takes one value, and may be repeated.
    Repeated,
}

/// One value as its author typed it.
#[derive(Clone, Copy)]
pub struct Typed<'a> {
    pub key: &'static str,
    pub word: &'a OsStr,
    /// Relative paths start from this folder.
    pub folder: &'a Path,
    /// Only an operator's value is spelt out. A program's reaches cloud-hypervisor as it is.
    pub is_operators: bool,
}

impl<'a> Typed<'a> {
    pub fn text(self) -> anyhow::Result<&'a str> {
        self.word.to_str().context("it is not UTF-8")
    }

    pub fn path(self) -> anyhow::Result<PathBuf> {
        Ok(self.folder.join(self.word))
    }

    /// A first value without a key gets `first_key`.
    pub fn key_values(self, first_key: &str) -> anyhow::Result<KeyValues> {
        let spelt =
            self.is_operators.then(|| spelling::spelt_out(self.text()?, first_key, self.folder));
        Ok(KeyValues::parse(spelt.transpose()?.as_deref().unwrap_or(self.text()?))?)
    }
}

/// How `--check` prints a value.
pub trait Show {
    fn show(&self) -> String;
}

/// The type of a field of [`TenantSpec`].
pub trait Holder: Default {
    type Item;
    const COUNT: Count;

    fn add(&mut self, item: Self::Item);
    fn is_set(&self) -> bool;
    fn to_json(&self) -> Value;

    /// By default, a flag replaces what the tenant file says.
    fn fill_in(&mut self, from_file: Self) {
        if !self.is_set() {
            *self = from_file;
        }
    }
}

impl Holder for bool {
    type Item = bool;
    const COUNT: Count = Count::Switch;

    fn add(&mut self, item: bool) {
        *self = item;
    }

    fn is_set(&self) -> bool {
        *self
    }

    fn to_json(&self) -> Value {
        (*self).into()
    }
}

impl<T: Show> Holder for Option<T> {
    type Item = T;
    const COUNT: Count = Count::One;

    fn add(&mut self, item: T) {
        *self = Some(item);
    }

    fn is_set(&self) -> bool {
        self.is_some()
    }

    fn to_json(&self) -> Value {
        self.as_ref().map(T::show).into()
    }
}

impl<T: Show> Holder for Vec<T> {
    type Item = T;
    const COUNT: Count = Count::List;

    fn add(&mut self, item: T) {
        self.push(item);
    }

    fn is_set(&self) -> bool {
        !self.is_empty()
    }

    fn to_json(&self) -> Value {
        self.iter().map(T::show).collect()
    }
}

pub struct Key {
    /// The key's name in a tenant file, and in the JSON of `--check`.
    pub name: &'static str,
    pub flag: Flag,
    pub help: &'static str,
    pub places: Places,
    pub count: Count,
    pub parse_into: fn(&mut TenantSpec, Typed) -> anyhow::Result<()>,
    pub is_set: fn(&TenantSpec) -> bool,
    pub to_json: fn(&TenantSpec) -> Value,
    /// Merges the second spec's value into the first.
    pub fill_in: fn(&mut TenantSpec, &mut TenantSpec),
    pub clear: fn(&mut TenantSpec),
}

impl Key {
    pub fn add(&self, spec: &mut TenantSpec, word: &OsStr, folder: &Path) -> anyhow::Result<()> {
        let is_operators = spec.author == Author::Operator;
        (self.parse_into)(spec, Typed { key: self.name, word, folder, is_operators })
    }
}

/// Declares `TenantSpec`, its table of `KEYS`, and a constant in `flag` for each key.
/// A key's doc comment is its text in `--help`.
macro_rules! tenant_spec {
    (keys { $(
        #[doc = $help:literal]
        $field:ident: $holder:ty, $constant:ident = $flag:literal, $($place:ident)|+, $parse:expr;
    )* } rest { $($rest:tt)* }) => {
        #[derive(Clone, Default)]
        pub struct TenantSpec {
            $(#[doc = $help] pub $field: $holder,)*
            $($rest)*
        }

        pub mod flag {
            $(pub const $constant: super::Flag = super::Flag($flag);)*
        }

        pub static KEYS: &[Key] = &[$(Key {
            name: stringify!($field),
            flag: flag::$constant,
            help: $help,
            places: Places::empty()$(.union(Places::$place))+,
            count: <$holder>::COUNT,
            parse_into: |spec, typed| $parse(typed).map(|item| spec.$field.add(item)),
            is_set: |spec| spec.$field.is_set(),
            to_json: |spec| spec.$field.to_json(),
            fill_in: |spec, other| spec.$field.fill_in(std::mem::take(&mut other.$field)),
            clear: |spec| spec.$field = Default::default(),
        }),*];
    };
}
pub(super) use tenant_spec;
