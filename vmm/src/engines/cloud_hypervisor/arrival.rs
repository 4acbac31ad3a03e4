//! Giving cloud-hypervisor a guest that was saved, or that moves here.

use std::sync::Arc;

use anyhow::Context;

use super::api::Api;
use super::migration::Layout;
use super::receiver::Receiver;
use crate::tenant::Tenant;
use crate::tenant::snapshot::Saved;

/// Returns when the guest runs, or could.
pub fn take_in(
    api: &Api,
    receiver: &mut Receiver,
    tenant: &Arc<Tenant>,
    mut saved: Saved,
    layout: &Layout,
    runs: bool,
) -> anyhow::Result<()> {
    receiver.configure(layout, &std::mem::take(&mut saved.ram))?;
    let state =
        saved.load(&tenant.engine.iommu(), |address, bytes| receiver.pages(address, bytes))?;
    api.shared()
        .assigned()
        .iter()
        .try_for_each(|device| device.claim())
        .context("cannot take the devices over")?;
    let images = || api.files.served.iter().map(|disk| &disk.image);
    images().try_for_each(|image| image.lock())?;
    receiver.state(state).and_then(|()| saved.commit(tenant))?;
    images().for_each(|image| image.gate.open());
    receiver.complete(runs)?;
    saved.note_started(tenant);
    Ok(())
}
