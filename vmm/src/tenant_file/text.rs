//! A tenant file's bytes, as an editor saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs::{Encoding, UTF_8};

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
