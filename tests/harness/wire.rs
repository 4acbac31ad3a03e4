//! A connection between the two tenants of a migration, on which a test sees each frame and decides its fate.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

pub struct Frame {
    pub kind: u32,
    pub payload: Vec<u8>,
}

impl Frame {
    /// Its kind, or for a step, that step's name.
    pub fn name(&self) -> &str {
        let kinds =
            ["", "manifest", "pages", "state", "end", "refusal", "report", "unlogged-pages"];
        let step = || std::str::from_utf8(&self.payload).unwrap().split('"').nth(1).unwrap();
        kinds.get(self.kind as usize).copied().unwrap_or_else(step)
    }
}

pub enum Fate {
    Pass,
    /// The other side finds nothing amiss, because the later checksums leave it out too.
    Lose,
    /// One of its bits changes after its checksum has been made.
    Damage,
    Cut,
}

pub struct Wire;

/// Returns when a side has closed its end.
fn carry(from: &UnixStream, mut to: &UnixStream, judge: impl Fn(&Frame) -> Fate) -> io::Result<()> {
    let (mut input, mut hash, mut head) = (BufReader::new(from), Xxh3::new(), [0; 8]);
    loop {
        input.read_exact(&mut head)?;
        if head == *b"ringfenc" {
            let mut rest = [0; 8];
            input.read_exact(&mut rest).and_then(|()| to.write_all(&[head, rest].concat()))?;
            hash.reset();
            continue;
        }
        let [kind, length] =
            [0, 4].map(|at| u32::from_le_bytes(head[at..][..4].try_into().unwrap()));
        let mut frame = Frame { kind, payload: vec![0; length as usize] };
        input.read_exact(&mut frame.payload).and_then(|()| input.read_exact(&mut [0; 8]))?;
        let fate = judge(&frame);
        match fate {
            Fate::Lose => continue,
            Fate::Cut => return from.shutdown(Shutdown::Both).and(to.shutdown(Shutdown::Both)),
            _ => [&head[..], &frame.payload].into_iter().for_each(|part| hash.update(part)),
        }
        frame.payload[0] ^= u8::from(matches!(fate, Fate::Damage));
        [&head[..], &frame.payload, &hash.digest().to_le_bytes()]
            .into_iter()
            .try_for_each(|part| to.write_all(part))?;
    }
}

impl Wire {
    pub const SOCKET: &str = "/tmp/wire.sock";

    /// Leads one connection from [`Self::SOCKET`] to `destination`, while `migrate` runs.
    pub fn to<T>(
        destination: &str,
        judge: impl FnMut(&Frame) -> Fate + Send,
        migrate: impl FnOnce() -> T,
    ) -> T {
        // An earlier test may have left it.
        let _ = std::fs::remove_file(Self::SOCKET);
        let (listener, judge) = (UnixListener::bind(Self::SOCKET).unwrap(), Mutex::new(judge));
        let one_way = |from: &UnixStream, to: &UnixStream| {
            // Either side's end, for whatever reason, is passed on.
            let _ = carry(from, to, |frame| judge.lock()(frame));
            let _ = from.shutdown(Shutdown::Read).and(to.shutdown(Shutdown::Write));
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                let (source, destination) =
                    (listener.accept().unwrap().0, UnixStream::connect(destination).unwrap());
                thread::scope(|scope| {
                    scope.spawn(|| {
                        one_way(&destination, &source);
                        // A source that is in doubt may keep its end open.
                        source.shutdown(Shutdown::Read)
                    });
                    one_way(&source, &destination);
                });
            });
            let value = panic::catch_unwind(AssertUnwindSafe(migrate));
            // This ends the wait for a source that has never come.
            drop(UnixStream::connect(Self::SOCKET));
            value.unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }
}
