//! cloud-hypervisor's standard error. It would wait for a stuck reader, and it logs without a limit
//! what a guest makes it do. So its lines go through our log.

use std::fs::File;
use std::io;
use std::sync::{Arc, OnceLock};

use ringfence_backend::guest_warn;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};

use super::pipes::Source;
use crate::tenant::console::PlainText;

const MAX_LINE: usize = 4096;
/// The prefix of cloud-hypervisor's log. Its last words, which say why it has failed, lack it.
const LOGGED: &str = "cloud-hypervisor: ";

/// After a line with these words, cloud-hypervisor ends the VM as if the guest had powered off.
const FATAL: [&str; 2] = ["VCPU generated error", "panicked"];

/// ringfence gets a VM's description by beginning a migration or a snapshot, and making that fail.
const PROVOKED: [&str; 3] = [
    "Migration failed: Socket error: failed to fill whole buffer",
    "Failed stopping dirty log after resuming VM",
    "saving/memory-ranges",
];

/// The first line that tells of such a failure.
pub type Fatal = Arc<OnceLock<String>>;

fn pass_on(line: &str, fatal: &Fatal) {
    if FATAL.iter().any(|words| line.contains(words)) {
        fatal.get_or_init(|| line.rsplit(" -- ").next().unwrap_or(line).into());
    }
    match line.trim_end() {
        "" => {}
        line if PROVOKED.iter().any(|words| line.contains(words)) => log::debug!("{line}"),
        line if line.starts_with(LOGGED) => guest_warn!("{line}"),
        line => log::error!("{LOGGED}{line}"),
    }
}

/// Our end, and its own.
pub fn pipe(fatal: Fatal) -> io::Result<(Source, File)> {
    let ((reader, writer), mut plain, mut pending) =
        (pipe_with(PipeFlags::CLOEXEC)?, PlainText::default(), String::new());
    fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    let take = move |bytes: &[u8]| {
        pending += &plain.of(bytes);
        let whole = if pending.len() > MAX_LINE {
            pending.len()
        } else {
            pending.rfind('\n').map_or(0, |end| end + 1)
        };
        pending.drain(..whole).as_str().lines().for_each(|line| pass_on(line, &fatal));
    };
    Ok(((reader.into(), Box::new(take)), writer.into()))
}
