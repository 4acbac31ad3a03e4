//! All that status, events, faults and a stop need. None of it waits for the service's lock,
//! which a request holds for as long as the host takes to pin.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use ringfence_policies::{Limits, Policy};

use super::events::Events;
use super::groups::Gate;
use super::status::Protection;
use crate::ram::GuestRam;

/// The service, as it last was between two requests.
#[derive(Default)]
pub struct Snapshot {
    pub policy: Policy,
    pub ram: Arc<GuestRam>,
    /// In the order of the status's devices.
    pub gates: Vec<Arc<Gate>>,
    pub status: Protection,
}

#[derive(Default)]
pub struct Board {
    pub limits: Limits,
    pub events: Events,
    pub hears_faults: AtomicBool,
    /// Whether the last status found a long request being served.
    pub was_busy: AtomicBool,
    pub faults: AtomicU64,
    /// The endpoints with a stopped queue, whose notice has found no buffer in the guest yet.
    pub untold: Mutex<BTreeSet<u32>>,
    snapshot: Mutex<Arc<Snapshot>>,
}

impl Board {
    pub(super) fn new(limits: Limits, events: Events) -> Self {
        Self { limits, events, ..Self::default() }
    }

    pub fn post(&self, snapshot: Snapshot) {
        // The old one may hold the last of a device or of RAM, which goes outside the lock.
        let _old = std::mem::replace(&mut *self.snapshot.lock(), Arc::new(snapshot));
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.lock().clone()
    }

    /// The snapshot's, with the faults as they are now.
    pub fn status(&self) -> Protection {
        let (snapshot, hears) = (self.snapshot(), self.hears_faults.load(Relaxed));
        let mut status = snapshot.status.clone();
        status.faults = hears.then(|| self.faults.load(Relaxed));
        for (gate, device) in snapshot.gates.iter().zip(&mut status.devices) {
            gate.complete(device, hears);
        }
        status
    }
}
