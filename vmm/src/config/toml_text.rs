//! A tenant file or host.toml: its bytes as an editor saved them, and the values that both have.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use ringfence_policies::Limits;
use ringfence_policies::options::{OptionError, same_name};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_SIZE: u64 = 1 << 20;
/// The format version of both kinds of file.
const VERSION: &str = "1";

pub struct Text {
    pub content: String,
    /// What its byte order mark said, if it had one.
    marked: Option<&'static Encoding>,
}

impl Text {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_SIZE, "it is over 1 MiB");
        Self::decode(&bytes)
    }

    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let marked = Encoding::for_bom(bytes).map(|(encoding, _)| encoding);
        let (content, _, is_damaged) = UTF_8.decode(bytes);
        let damage = content.find(char::REPLACEMENT_CHARACTER).filter(|_| is_damaged);
        let text = Self { content: content.into(), marked };
        damage.map_or(Ok(()), |at| {
            None.with_context(|| {
                format!("line {}: it is not UTF-8; save it as that", text.line_of(at))
            })
        })?;
        Ok(text)
    }

    pub fn line_of(&self, offset: usize) -> usize {
        1 + self.content.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }

    /// Encodes the text as it was when it was read.
    pub fn to_bytes(&self) -> Vec<u8> {
        let marked = format!("\u{feff}{}", self.content);
        match self.marked {
            None => self.content.clone().into(),
            Some(encoding) if encoding == UTF_8 => marked.into(),
            Some(encoding) if encoding == encoding_rs::UTF_16LE => {
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect()
            }
            Some(_) => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        }
    }
}

/// The value at this place, if it has no quotes around it.
fn bare_value(content: &str, at: usize) -> Option<&str> {
    let is_end = |c: char| c.is_whitespace() || "=,[]{}#\"'".contains(c);
    let before = content.get(..at)?.trim_end_matches(|c| !is_end(c));
    let (word, after) = content[before.len()..]
        .split_at(content[before.len()..].find(is_end).unwrap_or(content.len() - before.len()));
    let is_heading = before.trim_end_matches('[').ends_with('\n');
    let is_value = before.trim_end().ends_with(['=', ',', '['])
        && !is_heading
        && !after.trim_start().starts_with('=');
    Some(word)
        .filter(|word| is_value && !word.is_empty() && word.chars().all(|c| c.is_ascii_graphic()))
}

pub fn parse_toml(text: &Text) -> anyhow::Result<DeTable<'_>> {
    DeTable::parse(&text.content).map(Spanned::into_inner).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        let line = text.line_of(at);
        // Such as a curly quote or a no-break space, which look right.
        let is_odd = |c: &char| !c.is_ascii() && !c.is_alphanumeric();
        let odd = text.content.lines().nth(line - 1).and_then(|it| it.chars().find(is_odd));
        match (odd.map(u32::from), bare_value(&text.content, at)) {
            (Some(odd), _) => anyhow!(
                "line {line}: {}; the line has U+{odd:04X}, so type it again",
                error.message()
            ),
            (None, Some(word)) => anyhow!("line {line}: text needs quotes; write \"{word}\""),
            (None, None) => anyhow!("line {line}: {}", error.message()),
        }
    })
}

/// Checks the version, and gives `take` each other key, as `keys` spells it, with its line and its value.
pub fn read_keys(
    text: &Text,
    keys: &[&'static str],
    mut take: impl FnMut(&'static str, usize, &Spanned<DeValue>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (table, mut seen) = (parse_toml(text)?, Vec::new());
    let mut entries: Vec<_> = table.iter().collect();
    // The version goes first, because a later one may have other keys.
    entries.sort_by_cached_key(|(key, _)| (!same_name(key.get_ref(), "version"), key.span().start));
    let has_version = entries.first().is_some_and(|(key, _)| same_name(key.get_ref(), "version"));
    ensure!(has_version, "line 1: start it with version = {VERSION}");
    for (typed, value) in entries {
        let (line, typed) = (text.line_of(typed.span().start), typed.get_ref());
        let Some(&key) = keys.iter().find(|key| same_name(typed, key)) else {
            bail!("line {line}: {}", OptionError::unknown("key", &typed.to_lowercase(), keys));
        };
        ensure!(!seen.contains(&key), "line {line}: {key} is given twice; keep one");
        seen.push(key);
        if key != "version" {
            take(key, line, value)?;
            continue;
        }
        let version = scalar(value.get_ref()).with_context(|| format!("line {line}: version"))?;
        ensure!(
            version.trim() == VERSION,
            "line {line}: version: this ringfence reads version {VERSION}, not {version:?}"
        );
    }
    Ok(())
}

/// A number or a truth value counts as the text that it is written as.
pub fn scalar(value: &DeValue) -> anyhow::Result<String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        _ => bail!("give one value, in quotes"),
    }
}

/// One value counts as a list of one.
pub fn list(value: &DeValue) -> anyhow::Result<Vec<String>> {
    match value {
        DeValue::Array(values) => values.iter().map(|value| scalar(value.get_ref())).collect(),
        _ => Ok(vec![scalar(value)?]),
    }
}

/// The `[limits]` table. Its errors have their lines.
pub fn limits(table: &Spanned<DeValue>, text: &Text) -> anyhow::Result<Limits> {
    let DeValue::Table(entries) = table.get_ref() else {
        let line = text.line_of(table.span().start);
        bail!("line {line}: write limits as a table: [limits], and then key = \"value\"");
    };
    let (mut limits, mut seen) = (Limits::default(), Vec::new());
    for (key, value) in entries {
        let (line, key) = (text.line_of(key.span().start), key.get_ref());
        let is_repeated = seen.iter().any(|earlier: &&str| same_name(key, earlier));
        ensure!(!is_repeated, "line {line}: {key} is given twice; keep one");
        seen.push(key);
        list(value.get_ref())
            .and_then(|values| Ok(limits.set(key, &values)?))
            .with_context(|| format!("line {line}: {key:?} in [limits]"))?;
    }
    Ok(limits)
}
