//! Lines on their way to a reader that may be stuck. Those that find no room are dropped, and counted.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

const MOST_WAITING: usize = 1024;
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);

pub struct LineQueue {
    sender: SyncSender<Vec<u8>>,
    unwritten: Arc<AtomicU64>,
    pub dropped: AtomicU64,
}

/// Waits for room even if another program has made the descriptor non-blocking. A reader that has
/// gone gets nothing.
pub fn write_patiently(out: impl AsFd, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(&out, bytes) {
            Ok(written @ 1..) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(&out, PollFlags::OUT)], None)
            }
            _ => return,
        }
    }
}

impl LineQueue {
    pub fn start(out: impl AsFd + Send + 'static) -> io::Result<Self> {
        let ((sender, lines), unwritten) =
            (sync_channel::<Vec<u8>>(MOST_WAITING), Arc::<AtomicU64>::default());
        let left = unwritten.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            for line in lines {
                write_patiently(&out, &line);
                left.fetch_sub(1, SeqCst);
            }
        })?;
        Ok(Self { sender, unwritten, dropped: 0.into() })
    }

    pub fn push(&self, line: Vec<u8>) {
        self.unwritten.fetch_add(1, SeqCst);
        if self.sender.try_send(line).is_err() {
            self.unwritten.fetch_sub(1, SeqCst);
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    pub fn flush(&self) {
        let start = Instant::now();
        while self.unwritten.load(SeqCst) > 0 && start.elapsed() < FLUSH_PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

#[test]
fn a_stuck_reader_costs_only_lines_and_each_is_written_or_counted() {
    use std::io::BufRead;

    let (reader, writer) = rustix::pipe::pipe().unwrap();
    let queue = LineQueue::start(writer).unwrap();
    (0..10_000).for_each(|_| queue.push([&[b'x'; 99][..], b"\n"].concat()));
    let dropped = queue.dropped.load(Relaxed) as usize;
    drop(queue);
    assert!(dropped > 5000, "{dropped}");
    assert_eq!(io::BufReader::new(std::fs::File::from(reader)).lines().count(), 10_000 - dropped);
}
