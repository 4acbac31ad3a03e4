//! The thread that copies a NIC's completions back: before each of its interrupts goes on to
//! the guest, and by the clock for a guest that polls.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use super::interrupts::Targets;
use crate::pci::{Irq, PciFunction, new_eventfd, signal};

/// In milliseconds. The pause is short only while completions come without interrupts.
const SHORTEST_PAUSE: i32 = 1;
const LONGEST_PAUSE: i32 = 16;

pub struct Relay {
    /// What the device signals, for each vector.
    pub sources: Vec<EventFd>,
    /// The thread ends soon after this is dropped.
    _alive: Arc<()>,
}

impl Relay {
    /// `collect` says whether it found anything, or that the relay is to end.
    pub fn start(
        collect: impl Fn() -> Option<bool> + Send + 'static,
        targets: Arc<Targets>,
        device: &dyn PciFunction,
    ) -> io::Result<Self> {
        let counts = [Irq::Intx, Irq::Msi, Irq::MsiX].map(|irq| device.irq_count(irq));
        let (epoll, mut sources) = (Epoll::new()?, Vec::new());
        for vector in 0..counts.into_iter().max().unwrap_or(0) {
            let source = new_eventfd()?;
            // Each signal is an edge, so the count need never be read.
            let event = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, vector.into());
            epoll.ctl(ControlOperation::Add, source.as_raw_fd(), event)?;
            sources.push(source);
        }
        let alive = Arc::new(());
        let wanted = Arc::downgrade(&alive);
        let collect = move || wanted.upgrade().and_then(|_| collect());
        let thread = std::thread::Builder::new().name("completions".into());
        thread.spawn(move || relay(&epoll, &targets, collect))?;
        Ok(Self { sources, _alive: alive })
    }
}

fn relay(epoll: &Epoll, targets: &Targets, collect: impl Fn() -> Option<bool>) {
    let (mut events, mut pause) = ([EpollEvent::default(); 32], LONGEST_PAUSE);
    loop {
        // An error is a signal's interruption.
        let count = epoll.wait(pause, &mut events).unwrap_or(0);
        let Some(found) = collect() else { return };
        pause = match count {
            0 if found => SHORTEST_PAUSE,
            0 => (2 * pause).min(LONGEST_PAUSE),
            _ => LONGEST_PAUSE,
        };
        let (_, targets) = &*targets.lock();
        let signalled = events[..count].iter();
        signalled.filter_map(|event| targets.get(event.data() as usize)).for_each(signal);
    }
}
