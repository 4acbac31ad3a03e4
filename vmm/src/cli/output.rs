//! How commands print: as JSON for programs, or as plain text for a terminal.

use std::io::{self, Write};

use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> io::Result<()> {
        let shown = if self.json { serde_json::to_string_pretty(value)? } else { text() };
        writeln!(io::stdout(), "{shown}")
    }

    /// For a stream, in which each value is one line.
    pub fn line(self, value: &impl Serialize, text: impl FnOnce() -> String) -> io::Result<()> {
        io::stdout().write_all(self.as_line(value, text)?.as_bytes())
    }

    pub fn as_line(
        self,
        value: &impl Serialize,
        text: impl FnOnce() -> String,
    ) -> io::Result<String> {
        Ok(if self.json { serde_json::to_string(value)? } else { plain(&text()) } + "\n")
    }
}

/// Text that may have come from a socket or a file, without what would steer a terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, "?")
}

/// Columns as wide as their widest cell. The last cell of a row does not count, so it may run on.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<_>> =
        rows.into_iter().map(|row| row.iter().map(|it| plain(it)).collect()).collect();
    let width = |column: usize| {
        let cells = rows.iter().filter(|row| column + 1 < row.len()).map(|row| &row[column]);
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths = Vec::from_iter((0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width));
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:<0$}  ", widths[at]));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn heading(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| name.to_uppercase()).collect()
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn percent(part: u64, whole: u64) -> String {
    match whole {
        0 => "-".into(),
        _ => format!("{:.2}%", 100.0 * part as f64 / whole as f64),
    }
}

pub fn count_or_unknown(count: Option<u64>) -> String {
    count.map_or("unknown".into(), |count| count.to_string())
}
