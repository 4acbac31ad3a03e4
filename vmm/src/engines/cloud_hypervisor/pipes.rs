//! Pipes that cloud-hypervisor writes, and the threads that keep them empty.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, mkfifoat};

/// How soon a thread sees that it is to end.
const IDLE: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// A console writes byte by byte, so this lets them gather.
const GATHER: Duration = Duration::from_millis(2);
/// All that a pipe holds.
const CAPACITY: usize = 64 << 10;

/// A pipe that does not block, and what takes its bytes.
pub type Source = (File, Box<dyn FnMut(&[u8]) + Send>);

/// A pipe with a name, which goes when this is dropped.
pub struct Fifo(pub PathBuf);

impl Fifo {
    /// The file is a writer too, so that the pipe outlasts a reboot.
    pub fn make(path: &Path) -> io::Result<(Self, File)> {
        mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
        let fifo = Self(path.into());
        Ok((
            fifo,
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?,
        ))
    }
}

impl Drop for Fifo {
    fn drop(&mut self) {
        // The folder goes in the end, with whatever is left in it.
        let _ = fs::remove_file(&self.0);
    }
}

/// When it is dropped, all that was written has been taken.
pub struct Reader {
    ends: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

fn carry(mut sources: Vec<Source>, ends: &AtomicBool) {
    let mut pieces = vec![vec![0; CAPACITY]; sources.len()];
    loop {
        let is_last_round = ends.load(Ordering::Acquire);
        let reads = sources.iter_mut().zip(&mut pieces).rev();
        let lengths = Vec::from_iter(reads.map(|((pipe, _), piece)| pipe.read(piece).unwrap_or(0)));
        for (((_, take), piece), length) in
            sources.iter_mut().zip(&pieces).zip(lengths.into_iter().rev())
        {
            take(&piece[..length]);
        }
        if is_last_round {
            return;
        }
        // Whatever it says, the next reads tell.
        let _ = poll(
            &mut Vec::from_iter(sources.iter().map(|(pipe, _)| PollFd::new(pipe, PollFlags::IN))),
            Some(&IDLE),
        );
        thread::sleep(GATHER);
    }
}

impl Reader {
    /// What was written to one source ahead of something in a later one is also taken ahead of it.
    pub fn start(sources: Vec<Source>) -> io::Result<Self> {
        let ends = Arc::<AtomicBool>::default();
        let told_to_end = ends.clone();
        let thread = thread::Builder::new()
            .name("pipes".into())
            .spawn(move || carry(sources, &told_to_end))?;
        Ok(Self { ends, thread: Some(thread) })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.ends.store(true, Ordering::Release);
        self.thread.take().map(JoinHandle::join);
    }
}
