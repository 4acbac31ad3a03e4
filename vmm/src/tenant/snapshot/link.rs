//! A connection that carries a guest, or the talk about one. No wait on it outlasts its use.

use std::io::{self, BufReader, BufWriter, Cursor, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::stream::{Reader, Writer};
use crate::process::descriptors;

const GLANCE: Duration = Duration::from_millis(200);
/// A peer that neither reads nor answers keeps a guest paused for no longer. Its disk may be slow to sync.
const PATIENCE: Duration = Duration::from_secs(300);
const BUFFER: usize = 64 << 10;

type Condition = Box<dyn Fn() -> bool + Send>;

struct Shared {
    socket: UnixStream,
    is_wanted: Mutex<Condition>,
    /// The descriptors that have come, and those that go with the next bytes.
    incoming: Mutex<Vec<OwnedFd>>,
    outgoing: Mutex<Vec<OwnedFd>>,
}

#[derive(Clone)]
pub struct Link(Arc<Shared>);

pub type FramesIn = Reader<Box<dyn Read + Send>>;
pub type FramesOut = Writer<BufWriter<Link>>;

impl Link {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(GLANCE)).and(socket.set_write_timeout(Some(GLANCE)))?;
        let (is_wanted, (incoming, outgoing)) =
            (Mutex::new(Box::new(|| true) as _), Default::default());
        Ok(Self(Arc::new(Shared { socket, is_wanted, incoming, outgoing })))
    }

    /// `first` is what has been read from the socket already.
    pub fn frames_in(&self, first: Vec<u8>) -> FramesIn {
        Reader::new(Box::new(BufReader::new(Cursor::new(first).chain(self.clone()))))
    }

    pub fn frames_out(&self) -> FramesOut {
        Writer::new(BufWriter::with_capacity(BUFFER, self.clone()))
    }

    /// A read or a write that has to wait fails once this is false.
    pub fn wait_only_while(&self, is_wanted: impl Fn() -> bool + Send + 'static) {
        *self.0.is_wanted.lock() = Box::new(is_wanted);
    }

    pub fn wait_without_limit(&self) {
        // The call fails only for a timeout of zero.
        let _ = self.0.socket.set_read_timeout(None);
    }

    pub fn is_open(&self) -> bool {
        let mut polled = [PollFd::new(&self.0.socket, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Timespec::default())) != Ok(1)
    }

    pub fn socket(&self) -> &UnixStream {
        &self.0.socket
    }

    pub fn attach(&self, files: Vec<OwnedFd>) {
        *self.0.outgoing.lock() = files;
    }

    pub fn take_files(&self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.0.incoming.lock())
    }

    /// The peer reads the end of the stream.
    pub fn stop_sending(&self) {
        // The call fails only if the peer has gone.
        let _ = self.0.socket.shutdown(Shutdown::Write);
    }

    /// Returns when the peer has closed its end, or after this time.
    pub fn await_close(&self, patience: Duration) {
        let (start, mut bytes) = (Instant::now(), [0; 4096]);
        while start.elapsed() < patience
            && self
                .socket()
                .read(&mut bytes)
                .map_or_else(|it| it.kind() == ErrorKind::WouldBlock, |it| it > 0)
        {}
    }

    fn patiently(
        &self,
        mut call: impl FnMut(&UnixStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let start = Instant::now();
        loop {
            match call(&self.0.socket) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if self.0.is_wanted.lock()() && start.elapsed() < PATIENCE => {}
                Err(_) => {
                    // Later writes must not wait again.
                    self.stop_sending();
                    let is_late = start.elapsed() >= PATIENCE;
                    return Err(io::Error::other(if is_late {
                        "it has been silent for too long"
                    } else {
                        "it was called off"
                    }));
                }
                done => return done,
            }
        }
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|socket| descriptors::receive(socket, buffer, &mut self.0.incoming.lock()))
    }
}

impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let files = std::mem::take(&mut *self.0.outgoing.lock());
        self.patiently(|socket| descriptors::send(socket, bytes, &files))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
