//! Keeping the functions as they are while one VM of the VMM takes the place of another, with the same guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use ringfence_backend::pci::signal;
use vmm_sys_util::eventfd::EventFd;

use super::Shared;
use super::ram::Lease;

#[derive(Default)]
pub struct Generations {
    /// A connection that was made in an earlier one has no effect any more, not even by its end.
    current: AtomicU32,
    /// The interrupts that the new VM has connected. It is `None` unless a handover is under way.
    triggers: Mutex<Option<Vec<EventFd>>>,
}

impl Generations {
    pub fn current(&self) -> u32 {
        self.current.load(Ordering::SeqCst)
    }

    pub fn is_changing(&self) -> bool {
        self.triggers.lock().is_some()
    }

    pub fn note_triggers(&self, triggers: &[EventFd]) {
        self.triggers
            .lock()
            .iter_mut()
            .for_each(|all| all.extend(triggers.iter().flat_map(EventFd::try_clone)));
    }
}

pub struct Handover {
    shared: Arc<Shared>,
    _ram: Vec<Lease>,
}

impl Handover {
    pub fn begin(shared: Arc<Shared>) -> Self {
        Self { _ram: shared.ram.lease_all(), shared }
    }

    /// Call it before each VM goes, also one that has come in vain.
    pub fn disown_connections(&self) {
        *self.shared.generations.triggers.lock() = Some(Vec::new());
        self.shared.generations.current.fetch_add(1, Ordering::SeqCst);
    }

    /// Call it once the new VM has its state. The old one may have swallowed kicks and interrupts, so
    /// each is made once more, which does no harm.
    pub fn finish(self) {
        self.shared.iommu.kick_lanes(0, 1);
        self.shared.generations.triggers.lock().iter().flatten().for_each(signal);
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        *self.shared.generations.triggers.lock() = None;
    }
}
