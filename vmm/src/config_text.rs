//! A tenant file or host.toml: its bytes as an editor saved them, and the values that both have.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use ringfence_backend::vfio::Backend;
use ringfence_policies::Limits;
use ringfence_policies::options::{self, Pair, same_name};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_SIZE: u64 = 1 << 20;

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

    /// In the encoding that it came in.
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

pub fn parse_toml(text: &Text) -> anyhow::Result<DeTable<'_>> {
    DeTable::parse(&text.content).map(Spanned::into_inner).map_err(|error| {
        let line = text.line_of(error.span().map_or(0, |span| span.start));
        // Such as a curly quote or a no-break space, which look right.
        let is_odd = |c: &char| !c.is_ascii() && !c.is_alphanumeric();
        let odd = text.content.lines().nth(line - 1).and_then(|it| it.chars().find(is_odd));
        let hint = odd.map(|c| format!("; the line has U+{:04X}, so type it again", u32::from(c)));
        anyhow!("line {line}: {}{}", error.message(), hint.unwrap_or_default())
    })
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

pub fn host_iommu(value: &str) -> options::Result<Backend> {
    Pair { key: "host_iommu", value }.choice(&Backend::ALL)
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
