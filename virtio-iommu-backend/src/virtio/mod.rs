//! The virtio 1.x PCI transport, with MSI-X.

use std::io;
use std::sync::Arc;

use parking_lot::RwLock;
use virtio_queue::Queue;
use vmm_sys_util::eventfd::EventFd;

mod common_config;
mod pci;

pub use pci::VirtioPci;

pub const F_VERSION_1: u64 = 1 << 32;

/// The order of calls: `activate` once the driver is ready, `notify` at each kick, and `reset`.
pub trait VirtioDevice: Send + Sync {
    fn device_id(&self) -> u16;
    /// The PCI class, subclass and interface.
    fn class(&self) -> u32;
    fn features(&self) -> u64;
    /// The largest size of each queue. A size is a power of two.
    fn queue_sizes(&self) -> Vec<u16>;

    /// The device-specific configuration.
    fn config(&self) -> Vec<u8>;
    fn write_config(&self, _offset: u64, _data: &[u8]) {}

    /// `queues` has `None` where the driver left a queue disabled.
    fn activate(&self, features: u64, queues: Vec<Option<ActiveQueue>>) -> io::Result<()>;
    /// Precedes `activate`. The interrupt says that the configuration has changed.
    fn set_config_interrupt(&self, _interrupt: Interrupt) {}
    /// Runs on the thread that took the guest's exit.
    fn notify(&self, queue: u16);
    /// The device lets go of its queues before this returns.
    fn reset(&self);
    /// Follows `reset` when the whole machine resets.
    fn power_on(&self) {}
}

pub struct ActiveQueue {
    pub queue: Queue,
    pub interrupt: Interrupt,
}

/// A queue's MSI-X vector.
pub struct Interrupt {
    triggers: Arc<RwLock<Vec<EventFd>>>,
    vector: u16,
}

impl Interrupt {
    /// Does nothing if the driver polls.
    pub fn signal(&self) {
        if let Some(trigger) = self.triggers.read().get(usize::from(self.vector)) {
            // Only a full counter fails, and then an interrupt is pending already.
            let _ = trigger.write(1);
        }
    }

    /// The eventfd, for another process to signal.
    pub fn eventfd(&self) -> io::Result<Option<EventFd>> {
        self.triggers.read().get(usize::from(self.vector)).map(EventFd::try_clone).transpose()
    }
}
