//! Whose PCIe error it was. The kernel tells every function below a port of each error there.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The kernel's counts of errors, which stay open because a sandboxed tenant may open none.
pub struct ErrorCounts {
    /// The device's own errors of both kinds, and the fatal ones below its root port.
    ours: [File; 3],
    /// All below that port that are not fatal.
    non_fatal: File,
    at_start: (u64, u64),
    signals: u64,
}

/// Each file ends in its total.
fn total(file: &File) -> Option<u64> {
    let mut text = [0; 4096];
    let length = file.read_at(&mut text, 0).ok()?;
    std::str::from_utf8(&text[..length]).ok()?.split_whitespace().last()?.parse().ok()
}

impl ErrorCounts {
    /// `None` unless the device and its root port count their errors.
    pub fn of(device: &Path) -> Option<Self> {
        let open = |name| device.ancestors().find_map(|it| File::open(it.join(name)).ok());
        let own = |name| File::open(device.join(name)).ok();
        let mut counts = Self {
            ours: [
                own("aer_dev_fatal")?,
                own("aer_dev_nonfatal")?,
                open("aer_rootport_total_err_fatal")?,
            ],
            non_fatal: open("aer_rootport_total_err_nonfatal")?,
            at_start: (0, 0),
            signals: 0,
        };
        counts.at_start = counts.read()?;
        Some(counts)
    }

    fn read(&self) -> Option<(u64, u64)> {
        Some((self.ours.iter().map(total).sum::<Option<_>>()?, total(&self.non_fatal)?))
    }

    /// Whether these further signals were all for errors of others that left the link working.
    pub fn explain(&mut self, signals: u64) -> bool {
        self.signals += signals;
        let (ours, non_fatal) = self.at_start;
        self.read().is_some_and(|now| now.0 == ours && now.1 >= non_fatal + self.signals)
    }
}
