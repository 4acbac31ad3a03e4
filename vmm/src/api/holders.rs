//! Which tenant has which device. VFIO only says that some process has one, so the tenants are asked.

use std::collections::BTreeMap;

use anyhow::anyhow;
use ringfence_backend::vfio::AssignError;

use super::client;
use crate::config::DeviceSpec;
use crate::host::device::{Device, in_use_by};
use crate::process::threads;

/// The tenants by the addresses of their devices, as far as they answer this user.
#[derive(Default)]
pub struct Holders(BTreeMap<String, String>);

impl Holders {
    pub fn ask() -> Self {
        let answers = threads::runtime()
            .ok()
            .and_then(|it| it.block_on(client::survey(client::PATIENCE_AMONG_MANY)).ok());
        let mut holders = BTreeMap::new();
        for (name, status) in answers.into_iter().flatten() {
            let devices = status.into_iter().flat_map(|status| status.protection.devices);
            holders.extend(devices.map(|device| (device.host_address, name.to_string())));
        }
        Self(holders)
    }

    /// Asks only if one of these is in use. A launch has to do that before it confines itself.
    pub fn of(devices: &[DeviceSpec]) -> Self {
        let mut named = devices
            .iter()
            .filter_map(|it| Device::find(it.path.to_str().filter(|_| it.is_picked())?).ok());
        if named.any(|device| device.is_in_use()) { Self::ask() } else { Self::default() }
    }

    pub fn get(&self, address: &str) -> Option<&String> {
        self.0.get(address)
    }

    /// Names the tenant in the refusal of a device that is in use.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match error.downcast_ref() {
            Some(AssignError::InUse(address)) => match self.get(address) {
                Some(tenant) => anyhow!(in_use_by(address, tenant)),
                None => error,
            },
            _ => error,
        }
    }
}
