//! Keeping a disk, and the RAM that its requests write, unchanged while its guest is saved or moved.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::{RwLock, RwLockReadGuard};

use super::Image;
use crate::process::file_lock;
use crate::tenant::power::comes_true;

const GLANCE: Duration = Duration::from_millis(2);
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Gate {
    is_closed: AtomicBool,
    /// Each request that is being served has a share of it.
    serving: RwLock<()>,
}

impl Gate {
    pub fn new(is_closed: bool) -> Self {
        Self { is_closed: is_closed.into(), serving: RwLock::default() }
    }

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

    pub fn open(&self) {
        self.is_closed.store(false, Ordering::SeqCst);
    }
}

impl Image {
    pub fn try_clone_file(&self) -> std::io::Result<File> {
        self.file.try_clone()
    }

    /// Closes the gate. Returns when the requests that have begun are answered, and what they wrote is on the disk.
    pub fn freeze(&self) -> anyhow::Result<()> {
        let freeze = || {
            self.gate.is_closed.store(true, Ordering::SeqCst);
            ensure!(self.gate.serving.try_write_for(PATIENCE).is_some(), "a request does not end");
            if self.readonly { Ok(()) } else { Ok(self.flush()?) }
        };
        freeze().with_context(|| format!("cannot stop the disk {}", self.path.display()))
    }

    /// Readers share a disk, so they keep their locks.
    pub fn unlock(&self) -> anyhow::Result<()> {
        let unlocked = if self.readonly { Ok(()) } else { file_lock::release(&self.file) };
        unlocked.with_context(|| format!("cannot unlock {}", self.path.display()))
    }

    /// The other tenant of a move may take a moment to let go.
    pub fn lock(&self) -> anyhow::Result<()> {
        let mut locked = Ok(());
        comes_true(PATIENCE, || {
            locked = if self.readonly { Ok(()) } else { file_lock::for_writing(&self.file) };
            !locked.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        });
        locked.with_context(|| {
            format!("cannot lock {}, which another program may have", self.path.display())
        })
    }
}
