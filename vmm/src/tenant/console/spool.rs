//! The end of a stream of bytes. Its writer never waits: a reader that falls too far behind loses the oldest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};

const KEPT: usize = 1 << 20;
const PIECE: usize = 4096;
/// A console writes byte by byte, so this lets them gather.
const GATHER: Duration = Duration::from_millis(2);
/// The longest wait for a reader that is slow, but not stuck.
const LONGEST_FLUSH: Duration = Duration::from_secs(10);

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// What the followers of all spools have lost.
pub fn dropped_bytes() -> u64 {
    DROPPED.load(Relaxed)
}

/// Places count from the stream's first byte.
#[derive(Default)]
struct Ring {
    bytes: VecDeque<u8>,
    start: u64,
    /// How far the follower has written, and how long it may stall at the end.
    follower: Option<(u64, Duration)>,
    is_closed: bool,
}

impl Ring {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn unwritten(&self) -> Option<(u64, Duration)> {
        self.follower.filter(|(place, _)| *place < self.end())
    }
}

#[derive(Default)]
pub struct Spool {
    ring: Mutex<Ring>,
    grew: Condvar,
}

impl Spool {
    pub fn append(&self, bytes: &[u8]) {
        let ring = &mut *self.ring.lock();
        let surplus = (ring.bytes.len() + bytes.len()).saturating_sub(KEPT).min(ring.bytes.len());
        ring.bytes.drain(..surplus);
        ring.bytes.extend(bytes);
        ring.start += surplus as u64;
        if let Some((place, _)) = ring.follower.as_mut().filter(|(place, _)| *place < ring.start) {
            DROPPED.fetch_add(ring.start - std::mem::replace(place, ring.start), Relaxed);
        }
        self.grew.notify_one();
    }

    pub fn end(&self) -> u64 {
        self.ring.lock().end()
    }

    /// Where the last line starts, which is often a prompt.
    pub fn last_line(&self) -> u64 {
        let ring = self.ring.lock();
        ring.end()
            - ring.bytes.iter().rev().take(PIECE).take_while(|byte| **byte != b'\n').count() as u64
    }

    /// What is still kept from this place on, and the place after it.
    pub fn read(&self, place: u64, most: usize) -> (Vec<u8>, u64) {
        let ring = self.ring.lock();
        let place = place.clamp(ring.start, ring.end());
        let bytes =
            Vec::from_iter(ring.bytes.range((place - ring.start) as usize..).take(most).copied());
        let next = place + bytes.len() as u64;
        (bytes, next)
    }

    /// Starts the one thread that passes all of it on. `write` may wait for as long as it likes,
    /// but for no more than `patience` when the spool is closed.
    pub fn follow(
        self: &Arc<Self>,
        patience: Duration,
        mut write: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<()> {
        let spool = self.clone();
        let pass_on = move || {
            while let Some(place) = spool.await_unwritten() {
                let (bytes, next) = spool.read(place, PIECE);
                write(&bytes);
                spool
                    .ring
                    .lock()
                    .follower
                    .iter_mut()
                    .for_each(|(place, _)| *place = next.max(*place));
                if bytes.len() < PIECE {
                    thread::sleep(GATHER);
                }
            }
        };
        let mut ring = self.ring.lock();
        thread::Builder::new().name("console".into()).spawn(pass_on)?;
        ring.follower = Some((ring.start, patience));
        Ok(())
    }

    fn await_unwritten(&self) -> Option<u64> {
        let mut ring = self.ring.lock();
        self.grew.wait_while(&mut ring, |ring| ring.unwritten().is_none() && !ring.is_closed);
        ring.unwritten().map(|(place, _)| place)
    }

    /// Returns once the follower has written all, or is stuck.
    pub fn close(&self) {
        self.ring.lock().is_closed = true;
        self.grew.notify_one();
        let (start, mut progress) = (Instant::now(), (0, Instant::now()));
        let unwritten = || self.ring.lock().unwritten();
        while let Some((place, patience)) = unwritten() {
            if place != progress.0 {
                progress = (place, Instant::now());
            }
            if progress.1.elapsed() > patience || start.elapsed() > LONGEST_FLUSH {
                return;
            }
            thread::sleep(GATHER);
        }
    }
}

#[test]
fn a_stuck_follower_loses_the_oldest_bytes_and_gets_the_rest_in_order() {
    let (spool, (sender, pieces)) = (Arc::new(Spool::default()), std::sync::mpsc::sync_channel(0));
    spool.follow(Duration::ZERO, move |bytes| sender.send(bytes.to_vec()).unwrap()).unwrap();
    let all = Vec::from_iter((0..3 * KEPT).map(|index| (index % 251) as u8));
    all.chunks(1000).for_each(|piece| spool.append(piece));
    assert_eq!(spool.read(0, usize::MAX), (all[2 * KEPT..].into(), all.len() as u64));
    assert!(dropped_bytes() >= 2 * KEPT as u64);
    spool.close();
    let written = Vec::from_iter(pieces).concat();
    assert!(written.len() <= KEPT + PIECE && written.ends_with(&all[2 * KEPT..]));
}
