//! The kernel's files of figures. Each stays open, because a sandboxed tenant may open none.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

pub struct Statistics(File);

impl Statistics {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn text(&mut self) -> io::Result<String> {
        self.0.rewind()?;
        io::read_to_string(&self.0)
    }

    /// The sum of the numbers on the lines that start with these words.
    pub fn sum(&mut self, keys: &[&str]) -> io::Result<u64> {
        let number = |line: &str| {
            let mut words = line.split_whitespace();
            words.next().filter(|key| keys.contains(key)).and(words.next())?.parse::<u64>().ok()
        };
        Ok(self.text()?.lines().filter_map(number).sum())
    }

    /// `None` for a word, such as a cgroup's "max".
    pub fn number(&mut self) -> io::Result<Option<u64>> {
        Ok(self.text()?.trim().parse().ok())
    }
}
