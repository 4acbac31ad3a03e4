//! The device behind a trap, as the host uses it.

use std::sync::Arc;

use parking_lot::Mutex;
use ringfence_policies::nic::Profile;

use crate::pci::PciFunction;

#[derive(Clone)]
pub struct Trap {
    pub device: Arc<dyn PciFunction>,
    pub profile: &'static Profile,
    /// A doorbell and its value. It reaches the device before any later `read` or `write`.
    due: Arc<Mutex<Option<(u32, u32)>>>,
}

impl Trap {
    pub(super) fn new(device: Arc<dyn PciFunction>, profile: &'static Profile) -> Self {
        Self { device, profile, due: Arc::default() }
    }

    pub fn is_of_same_device(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }

    pub fn read(&self, register: u32) -> u32 {
        self.ring();
        let mut bytes = [0; 4];
        self.device.read_bar(0, register.into(), &mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn write(&self, register: u32, value: u32) {
        self.ring();
        self.device.write_bar(0, register.into(), &value.to_le_bytes());
    }

    /// Leaves the write to [`Self::ring`], for when the tenant's lock is free: the interrupt that
    /// follows a doorbell needs that lock.
    pub fn ring_later(&self, doorbell: u32, value: u32) {
        self.replace_due(Some((doorbell, value)));
    }

    pub fn ring(&self) {
        self.replace_due(None);
    }

    fn replace_due(&self, next: Option<(u32, u32)>) {
        let mut due = self.due.lock();
        if let Some((doorbell, value)) = std::mem::replace(&mut *due, next) {
            self.device.write_bar(0, doorbell.into(), &value.to_le_bytes());
        }
    }
}
