//! The `key=value,key=value` syntax that policies share with cloud-hypervisor's flags.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

/// What is wrong with an option, and how to put it right.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct OptionError(String);

impl OptionError {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// `word` is none of the `known` words of this kind.
    pub fn unknown(kind: &str, word: &str, known: &[&str]) -> Self {
        let nearest = known
            .iter()
            .map(|name| (strsim::damerau_levenshtein(word, name), name))
            .min()
            .filter(|(distance, name)| *distance <= name.len().div_ceil(3));
        let hint = nearest.map_or(String::new(), |(_, name)| format!(" (did you mean {name:?}?)"));
        Self(format!("unknown {kind} {word:?}{hint}; use one of: {}", known.join(", ")))
    }
}

pub type Result<T> = std::result::Result<T, OptionError>;

/// Splits at the commas that are outside quotes and brackets.
pub fn split(text: &str) -> Result<Vec<&str>> {
    let (mut parts, mut start, mut depth, mut quoted) = (Vec::new(), 0, 0, false);
    for (at, character) in text.char_indices() {
        match character {
            '"' => quoted = !quoted,
            '[' if !quoted => depth += 1,
            ']' if !quoted => depth -= 1,
            ',' if !quoted && depth == 0 => {
                parts.push(text[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
    }
    if quoted || depth != 0 {
        return Err(OptionError(format!("a quote or bracket in {text:?} has no partner")));
    }
    parts.push(text[start..].trim());
    parts.retain(|part| !part.is_empty());
    Ok(parts)
}

/// One `key=value`, or a bare `key` with an empty value.
#[derive(Clone, Copy, Debug)]
pub struct Pair<'a> {
    pub key: &'a str,
    pub value: &'a str,
}

pub fn pairs(text: &str) -> Result<Vec<Pair<'_>>> {
    let (mut pairs, mut keys) = (Vec::new(), BTreeSet::new());
    for part in split(text)? {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        let (key, value) = (key.trim(), value.trim().trim_matches('"'));
        if !keys.insert(key) {
            return Err(OptionError(format!("{key:?} is given twice; keep one")));
        }
        pairs.push(Pair { key, value });
    }
    Ok(pairs)
}

const SIZE_UNITS: [(&str, u64); 5] =
    [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10), ("", 1)];
const TIME_UNITS: [(&str, u64); 4] =
    [("min", 60_000_000), ("s", 1_000_000), ("ms", 1000), ("us", 1)];
/// It is read, and shown as minutes.
const HOUR: (&str, u64) = ("h", 3_600_000_000);

/// Names are the same in any letter case, and with `_` for `-`.
pub fn same_name(typed: &str, name: &str) -> bool {
    typed.replace('_', "-").eq_ignore_ascii_case(&name.replace('_', "-"))
}

impl Pair<'_> {
    pub fn invalid(&self, wanted: impl Display) -> OptionError {
        OptionError(format!("{}={:?} is not valid; give {wanted}", self.key, self.value))
    }

    pub fn text(&self) -> Result<&str> {
        Some(self.value).filter(|value| !value.is_empty()).ok_or_else(|| self.invalid("a value"))
    }

    pub fn toggle(&self) -> Result<bool> {
        self.choice(&[("on", true), ("true", true), ("off", false), ("false", false)])
            .map_err(|_| self.invalid("on or off"))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let found = choices.iter().find(|(name, _)| same_name(self.value, name));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            OptionError::unknown(self.key, self.value, &names)
        })
    }

    pub fn number(&self, range: RangeInclusive<u32>) -> Result<u32> {
        let number = self.value.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            self.invalid(format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    /// Bytes. Units are powers of two: `512M`, `0.5g`, `512Mi` and `512 MiB` are the same.
    /// A fraction is rounded down to whole pages, and from 1 GiB on to whole MiB.
    pub fn size(&self) -> Result<u64> {
        let upper = self.value.to_ascii_uppercase();
        let bare = upper.strip_suffix('B').unwrap_or(&upper);
        let bytes = scaled(bare.strip_suffix('I').unwrap_or(bare), &SIZE_UNITS)
            .ok_or_else(|| self.invalid("a size such as 512M or 4G"))?;
        let grain = [(1 << 30, 1 << 20), (1 << 20, crate::PAGE_SIZE)]
            .into_iter()
            .find(|(least, _)| bytes >= *least && bare.contains('.'));
        Ok(grain.map_or(bytes, |(_, grain)| bytes - bytes % grain))
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Result<Duration> {
        let units = [&TIME_UNITS[..], &[HOUR]].concat();
        let micros = scaled(&self.value.to_ascii_lowercase(), &units);
        micros.map(Duration::from_micros).filter(|time| range.contains(time)).ok_or_else(|| {
            let (low, high) = (format_duration(*range.start()), format_duration(*range.end()));
            self.invalid(format!("a time with its unit (us, ms, s, min, h) from {low} to {high}"))
        })
    }
}

/// A fraction is rounded down. The smallest unit takes none.
fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    let &(_, scale) = units.iter().find(|(name, _)| *name == unit.trim())?;
    let (whole, fraction) = number.split_once('.').filter(|_| scale > 1).unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let amount = digits.checked_mul(scale.into())? / 10u128.checked_pow(fraction.len() as u32)?;
    amount.try_into().ok()
}

fn in_largest_unit(amount: u64, units: &[(&str, u64)]) -> String {
    let exact = units.iter().find(|(_, scale)| amount >= *scale && amount.is_multiple_of(*scale));
    exact.map_or("0".into(), |(name, scale)| format!("{}{name}", amount / scale))
}

/// The inverse of [`Pair::size`].
pub fn format_size(bytes: u64) -> String {
    in_largest_unit(bytes, &SIZE_UNITS)
}

/// The inverse of [`Pair::duration`].
pub fn format_duration(time: Duration) -> String {
    in_largest_unit(time.as_micros() as u64, &TIME_UNITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(value: &str) -> Result<u64> {
        Pair { key: "size", value }.size()
    }

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in
            ["512M", "512m", "512 MiB", "512MB", "512Mi", "0.5G", ".5 GiB", "524288K", "536870912"]
        {
            assert_eq!(size(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(
            ["1.2G", "0.7G", "1.5K"].map(size),
            [Ok(1228 << 20), Ok(183_500 << 12), Ok(1536)]
        );
        for text in ["", "M", "-1G", "1.5", "1.2.3G", ".G", "1X", "99999999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn commas_in_quotes_and_brackets_do_not_split() {
        let pairs = pairs(r#"path="a,b",affinity=[0@[1,2]], bare"#).unwrap();
        let found: Vec<_> = pairs.iter().map(|pair| (pair.key, pair.value)).collect();
        assert_eq!(found, [("path", "a,b"), ("affinity", "[0@[1,2]]"), ("bare", "")]);
        assert!(split("a=[1,2").is_err());
    }
}
