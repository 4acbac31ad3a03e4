//! The thread that copies a NIC's completions back: before each of its interrupts goes on to
//! the guest, and by the clock for a guest that polls.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use crate::iommu::Iommu;
use crate::pci::{Irq, PciFunction, new_eventfd, splice_triggers};

/// In milliseconds. The pause is short only while completions come without interrupts.
const SHORTEST_PAUSE: i32 = 1;
const LONGEST_PAUSE: i32 = 16;

/// The guest's eventfds, and their kind.
type Targets = Mutex<(Option<Irq>, Vec<EventFd>)>;

/// The thread ends soon after this is dropped.
pub struct Relay {
    /// What the device signals, for each vector.
    sources: Vec<EventFd>,
    targets: Arc<Targets>,
}

impl Relay {
    pub fn start(iommu: Arc<Iommu>, endpoint: u32, device: &dyn PciFunction) -> io::Result<Self> {
        let counts = [Irq::Intx, Irq::Msi, Irq::MsiX].map(|irq| device.irq_count(irq));
        let (epoll, mut sources) = (Epoll::new()?, Vec::new());
        for vector in 0..counts.into_iter().max().unwrap_or(0) {
            let source = new_eventfd()?;
            // Each signal is an edge, so the count need never be read.
            let event = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, vector.into());
            epoll.ctl(ControlOperation::Add, source.as_raw_fd(), event)?;
            sources.push(source);
        }
        let targets = Arc::default();
        let weak = Arc::downgrade(&targets);
        let thread = std::thread::Builder::new().name("completions".into());
        thread.spawn(move || relay(&epoll, &weak, &iommu, endpoint))?;
        Ok(Self { sources, targets })
    }

    /// Takes the guest's eventfds, and returns those for the device.
    pub fn interpose(
        &self,
        irq: Irq,
        first: u32,
        triggers: Vec<EventFd>,
    ) -> io::Result<Vec<EventFd>> {
        let (kind, targets) = &mut *self.targets.lock();
        if kind.replace(irq) != Some(irq) {
            targets.clear();
        }
        let count = triggers.len();
        splice_triggers(targets, self.sources.len() as u32, first, triggers)?;
        self.sources[first as usize..][..count].iter().map(EventFd::try_clone).collect()
    }

    /// `None` is every kind.
    pub fn disconnect(&self, irq: Option<Irq>) {
        let mut targets = self.targets.lock();
        if irq.is_none() || targets.0 == irq {
            *targets = Default::default();
        }
    }
}

fn relay(epoll: &Epoll, targets: &Weak<Targets>, iommu: &Iommu, endpoint: u32) {
    let (mut events, mut pause) = ([EpollEvent::default(); 32], LONGEST_PAUSE);
    loop {
        // An error is a signal's interruption.
        let count = epoll.wait(pause, &mut events).unwrap_or(0);
        let Some(targets) = targets.upgrade() else { return };
        let found = iommu.collect_completions(endpoint);
        pause = match count {
            0 if found => SHORTEST_PAUSE,
            0 => (2 * pause).min(LONGEST_PAUSE),
            _ => LONGEST_PAUSE,
        };
        let (_, targets) = &*targets.lock();
        for target in events[..count].iter().filter_map(|event| targets.get(event.data() as usize))
        {
            // Only a full counter fails, and then an interrupt is pending already.
            let _ = target.write(1);
        }
    }
}
