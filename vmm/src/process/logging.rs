//! The log, on standard error. A tenant never waits for whoever reads that.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use log::LevelFilter;

use crate::process::line_queue::{LineQueue, write_patiently};

static QUEUE: OnceLock<LineQueue> = OnceLock::new();

/// The log's target, which gets each line in one write.
struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match QUEUE.get() {
            Some(queue) => queue.push(line.into()),
            None => write_patiently(io::stderr(), line),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start(level: LevelFilter) {
    // Other crates log what a guest makes them do, without a rate limit.
    env_logger::Builder::new()
        .filter_module("ringfence", level)
        .target(env_logger::Target::Pipe(Box::new(Lines)))
        // The carriage return is for a terminal that the guest's console has made raw.
        .format(|out, record| {
            let end = if rustix::termios::isatty(io::stderr()) { "\r" } else { "" };
            writeln!(out, "ringfence: {}{end}", record.args())
        })
        .init();
}

/// From now on a thread writes the lines. Call it once Landlock holds, and after any fork.
pub fn stop_waiting() -> anyhow::Result<()> {
    let queue = LineQueue::start(io::stderr()).context("cannot start the log's thread")?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, |queue| queue.dropped.load(Relaxed))
}

/// Writes what is left at the end of the process. It gives up on a stuck reader.
pub fn flush() {
    QUEUE.get().into_iter().for_each(LineQueue::flush);
}
