//! The virtio 1.x PCI transport.

use std::io;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_queue::Queue;

mod common_config;
mod interrupts;
mod pci;

pub use interrupts::Interrupt;
pub use pci::VirtioPci;

pub const F_VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;

/// A device goes through these steps for each driver that the guest starts:
///
/// 1. The driver reads `features`, `queue_sizes` and `config`.
/// 2. When the driver is ready, the transport calls `set_config_interrupt` and then `activate`.
/// 3. `notify` follows each kick.
/// 4. `reset` ends the driver's use of it, and may come at any step. A machine's reset adds `power_on`.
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
