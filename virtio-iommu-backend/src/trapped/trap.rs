//! The device behind a trap, as the host uses it.

use std::sync::Arc;

use ringfence_policies::nic::Profile;

use crate::pci::PciFunction;

#[derive(Clone)]
pub struct Trap {
    pub device: Arc<dyn PciFunction>,
    pub profile: &'static Profile,
}

impl Trap {
    pub fn is_of_same_device(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }

    pub fn read(&self, register: u32) -> u32 {
        let mut bytes = [0; 4];
        self.device.read_bar(0, register.into(), &mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn write(&self, register: u32, value: u32) {
        self.device.write_bar(0, register.into(), &value.to_le_bytes());
    }
}
