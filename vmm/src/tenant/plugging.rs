//! Adding a device to a running tenant, and removing one. Each function blocks until that has happened.

use std::time::Duration;

use parking_lot::MutexGuard;
use ringfence_backend::iommu::events::Event;
use ringfence_policies::options::format_duration;

use super::power::{check_state, comes_true};
use super::{Failure, Tenant};
use crate::config::{DeviceSpec, vm_json};

fn refusal(error: anyhow::Error) -> Failure {
    Failure::refusal(format!("{error:#}"))
}

fn take_turn(tenant: &Tenant) -> Result<MutexGuard<'_, ()>, Failure> {
    let turn =
        tenant.switching.turn.try_lock_for(Duration::from_millis(super::DEFAULT_TIMEOUT_MS / 2));
    turn.ok_or(Failure::refusal(
        "a switch of policy, a snapshot or a change of its devices is under way",
    ))
}

pub fn add(tenant: &Tenant, text: &str, taken_as: Option<&str>) -> Result<(), Failure> {
    let device = DeviceSpec::from_text(text).map_err(Failure::bad_request)?;
    let taking =
        DeviceSpec::from_text(taken_as.unwrap_or(text)).map_err(Failure::bad_request)?.taking;
    vm_json::check_is_ready(&device).map_err(Failure::bad_request)?;
    check_state(tenant, tenant.life.is_alive())?;
    let _turn = take_turn(tenant)?;
    device.check_allowed_under(&tenant.engine.iommu().policy()).map_err(refusal)?;
    let path = device.path.clone();
    tenant.engine.add_device(device).map_err(refusal)?;
    tenant.takings.lock().insert(path, taking);
    tenant.announce_devices();
    Ok(())
}

/// `name` is the device's address on the host, or its id. Returns the address.
pub fn remove(tenant: &Tenant, name: &str, timeout: Duration) -> Result<String, Failure> {
    check_state(tenant, tenant.life.is_alive())?;
    let _turn = take_turn(tenant)?;
    let address = tenant.engine.remove_device(name).map_err(refusal)?;
    if !comes_true(timeout, || !tenant.engine.iommu().device_names().contains(&address)) {
        let reason = format!(
            "its guest has not let go of {address} within {}; the device goes when it does, or at its next boot",
            format_duration(timeout)
        );
        return Err(Failure::late(tenant.why_late(&reason)));
    }
    tenant.announce_devices();
    Ok(address)
}

impl Tenant {
    /// Makes an event of each device that has come or gone since the last call, whoever has caused that.
    pub(super) fn announce_devices(&self) {
        let mut known = self.devices.lock();
        // At its end, a tenant gives all of them back.
        if self.stop.has_begun() || self.life.has_ended() {
            return;
        }
        let now = self.engine.iommu().device_names();
        let gone = known
            .iter()
            .filter(|it| !now.contains(it))
            .cloned()
            .map(|device| Event::DeviceRemoved { device });
        let come = now
            .iter()
            .filter(|it| !known.contains(it))
            .cloned()
            .map(|device| Event::DeviceAdded { device });
        gone.chain(come).for_each(|event| self.life.events.push(event));
        *known = now;
    }
}
