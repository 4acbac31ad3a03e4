//! Keeping a disk, and the RAM that its requests write, unchanged while a snapshot is made.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::{RwLock, RwLockReadGuard};

use super::Image;
use crate::host::disk::{GoOn, Stamp};

const GLANCE: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Gate {
    is_closed: Arc<AtomicBool>,
    /// Each request that is being served has a share of it.
    serving: RwLock<()>,
}

/// The gate opens when this is dropped.
pub struct Closed(Arc<AtomicBool>);

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.store(false, Ordering::SeqCst);
    }
}

impl Gate {
    /// Hold the result from taking a request until its answer. It is `None` if `stop` is set while the gate is closed.
    pub fn pass(&self, stop: &AtomicBool) -> Option<RwLockReadGuard<'_, ()>> {
        loop {
            let share = self.serving.read();
            if !self.is_closed.load(Ordering::SeqCst) {
                return Some(share);
            }
            drop(share);
            if stop.load(Ordering::Acquire) {
                return None;
            }
            std::thread::sleep(GLANCE);
        }
    }
}

impl Image {
    /// Returns when the requests that have begun are answered, and what they wrote is on the disk.
    pub fn freeze(&self, go_on: GoOn) -> anyhow::Result<(Stamp, Closed)> {
        let freeze = || {
            self.gate.is_closed.store(true, Ordering::SeqCst);
            let closed = Closed(self.gate.is_closed.clone());
            ensure!(self.gate.serving.try_write_for(PATIENCE).is_some(), "a request does not end");
            if !self.readonly {
                self.flush()?;
            }
            Ok((Stamp::of(&self.file, go_on)?, closed))
        };
        freeze().with_context(|| format!("cannot stop the disk {}", self.path.display()))
    }
}
