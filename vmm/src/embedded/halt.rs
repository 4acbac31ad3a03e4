//! How any thread ends a boot.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};

pub enum Reason {
    Reset,
    /// With the process's exit code.
    Exit(u8),
    Failed(anyhow::Error),
}

#[derive(Default)]
pub struct Halt {
    /// Mirrors `reason`, for vCPUs to test without a lock.
    requested: AtomicBool,
    reason: Mutex<Option<Reason>>,
    changed: Condvar,
}

impl Halt {
    /// The first reason stands, except that any other overrules a reset.
    pub fn request(&self, reason: Reason) {
        let mut current = self.reason.lock();
        if matches!(*current, None | Some(Reason::Reset)) {
            *current = Some(reason);
        }
        self.requested.store(true, Ordering::Release);
        self.changed.notify_all();
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Acquire)
    }

    pub fn wait(&self) {
        self.changed.wait_while(&mut self.reason.lock(), |reason| reason.is_none());
    }

    /// Call it once the vCPUs have stopped, so that nothing of this boot ends the next.
    pub fn take(&self) -> Option<Reason> {
        let mut reason = self.reason.lock();
        self.requested.store(false, Ordering::Release);
        reason.take()
    }
}
