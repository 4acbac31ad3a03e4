//! A tenant's keys as flags of `ringfence run` and `ringfence serve`.

use std::ffi::OsString;

use anyhow::Context;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::key::{Count, Key};
use super::spec::keys_in;
use super::{Places, TenantSpec, flag};

pub type RunFlags = SpecFlags<{ Places::RUN.bits() }>;
pub type ServeFlags = SpecFlags<{ Places::SERVE.bits() }>;

/// Each value that the command line has for a key of these places.
pub struct SpecFlags<const PLACES: u8>(Vec<(&'static Key, OsString)>);

fn argument(key: &'static Key) -> Arg {
    let long = key.flag.0.trim_start_matches('-');
    let argument = Arg::new(key.name).long(long).help(key.help.trim());
    let check_usage = move |word: OsString| match key.places.contains(Places::USAGE) {
        true => key.add(&mut TenantSpec::default(), &word, "".as_ref()).map(|()| word),
        false => Ok(word),
    };
    let with_value = |argument: Arg| {
        argument
            .value_name(long.to_uppercase().replace('-', "_"))
            .value_parser(OsStringValueParser::new().try_map(check_usage))
            .allow_hyphen_values(key.flag == flag::CMDLINE)
    };
    match key.count {
        Count::Switch => argument.action(ArgAction::SetTrue),
        Count::One => with_value(argument),
        Count::List => with_value(argument).action(ArgAction::Append).num_args(1..),
        Count::Repeated => with_value(argument).action(ArgAction::Append),
    }
}

impl<const PLACES: u8> SpecFlags<PLACES> {
    fn keys() -> impl Iterator<Item = &'static Key> {
        keys_in(Places::from_bits_retain(PLACES))
    }

    /// Adds the flags' values to a spec.
    pub fn add_to(&self, spec: &mut TenantSpec) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|(key, word)| key.add(spec, word, "".as_ref()).context(key.flag))
    }
}

impl<const PLACES: u8> Args for SpecFlags<PLACES> {
    fn augment_args(command: Command) -> Command {
        command.args(Self::keys().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const PLACES: u8> FromArgMatches for SpecFlags<PLACES> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let words = |key: &Key| match key.count {
            Count::Switch => Vec::from_iter(matches.get_flag(key.name).then(|| "on".into())),
            _ => matches.get_many::<OsString>(key.name).into_iter().flatten().cloned().collect(),
        };
        let given =
            Self::keys().flat_map(|key| words(key).into_iter().map(move |word| (key, word)));
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
