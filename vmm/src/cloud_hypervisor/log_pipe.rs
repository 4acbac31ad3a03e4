//! cloud-hypervisor empties a console's file at each boot, and knows no limit. So it gets a pipe
//! in that file's place, and what it writes there goes on to the log.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::console_log::ConsoleLog;

/// How soon the thread sees that it is to end.
const IDLE: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// A console writes byte by byte, so this lets them gather.
const GATHER: Duration = Duration::from_millis(2);

/// When it is dropped, all that was written is in the log.
pub struct LogPipe {
    pub log: PathBuf,
    pub pipe: PathBuf,
    ends: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

fn carry(mut pipe: File, mut log: ConsoleLog, ends: &AtomicBool) {
    let mut bytes = [0; 4096];
    loop {
        let is_last_round = ends.load(Ordering::Acquire);
        while let Ok(length @ 1..) = pipe.read(&mut bytes) {
            log.append(&bytes[..length]);
        }
        if is_last_round {
            return;
        }
        // Whatever it says, the next read tells.
        let _ = poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&IDLE));
        thread::sleep(GATHER);
    }
}

impl LogPipe {
    pub fn start(pipe: PathBuf, log: PathBuf, file: ConsoleLog) -> io::Result<Self> {
        mkfifoat(CWD, &pipe, Mode::RUSR | Mode::WUSR)?;
        let mut started = Self { log, pipe, ends: Arc::default(), thread: None };
        // With a writer of our own, the pipe outlasts a reboot.
        let reader = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&started.pipe)?;
        let ends = started.ends.clone();
        let thread = thread::Builder::new().name("console-log".into());
        started.thread = Some(thread.spawn(move || carry(reader, file, &ends))?);
        Ok(started)
    }
}

impl Drop for LogPipe {
    fn drop(&mut self) {
        self.ends.store(true, Ordering::Release);
        self.thread.take().map(JoinHandle::join);
        // The folder goes in the end, with whatever is left in it.
        let _ = fs::remove_file(&self.pipe);
    }
}
