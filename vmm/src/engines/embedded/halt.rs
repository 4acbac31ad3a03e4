//! How any thread ends a boot, and how the vCPUs are held.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub enum Reason {
    Reset,
    PowerOff,
    /// The process is to end with this exit code.
    Exit(u8),
    Failed(anyhow::Error),
}

#[derive(Default)]
pub struct Halt {
    /// Mirrors `reason`, for vCPUs to test without a lock.
    requested: AtomicBool,
    /// This changes only under the lock of `reason`.
    is_holding: AtomicBool,
    is_poked: AtomicBool,
    held: AtomicUsize,
    reason: Mutex<Option<Reason>>,
    changed: Condvar,
}

impl Halt {
    /// The first reason stands, unless another boot could follow it.
    pub fn request(&self, reason: Reason) {
        let mut current = self.reason.lock();
        match (&*current, &reason) {
            (Some(Reason::Exit(_) | Reason::Failed(_)), _) | (Some(_), Reason::Reset) => {}
            _ => *current = Some(reason),
        }
        self.requested.store(true, Ordering::Release);
        self.changed.notify_all();
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Acquire)
    }

    /// Returns whether there is a reason by then.
    pub fn wait_for(&self, time: Duration) -> bool {
        let mut reason = self.reason.lock();
        let goes_on = |reason: &mut Option<_>| {
            reason.is_none() && !self.is_poked.swap(false, Ordering::Relaxed)
        };
        self.changed.wait_while_for(&mut reason, goes_on, time);
        reason.is_some()
    }

    /// Ends a [`Self::wait_for`] early.
    pub fn poke(&self) {
        let _reason = self.reason.lock();
        self.is_poked.store(true, Ordering::Relaxed);
        self.changed.notify_all();
    }

    /// Call it once the vCPUs have stopped, so that nothing of this boot ends the next.
    pub fn take(&self) -> Option<Reason> {
        let mut reason = self.reason.lock();
        self.requested.store(false, Ordering::Release);
        self.is_holding.store(false, Ordering::Release);
        reason.take()
    }

    pub fn set_holding(&self, is_holding: bool) {
        let _reason = self.reason.lock();
        self.is_holding.store(is_holding, Ordering::Release);
        self.changed.notify_all();
    }

    pub fn is_holding(&self) -> bool {
        self.is_holding.load(Ordering::Acquire)
    }

    /// Holds the calling vCPU until the hold or the boot ends.
    pub fn stand_still(&self) {
        self.held.fetch_add(1, Ordering::SeqCst);
        self.changed
            .wait_while(&mut self.reason.lock(), |reason| reason.is_none() && self.is_holding());
        self.held.fetch_sub(1, Ordering::SeqCst);
    }

    pub fn held(&self) -> usize {
        self.held.load(Ordering::SeqCst)
    }
}
