//! Watching a tenant's load for a while.

use std::time::Duration;

use anyhow::Context;
use ringfence_policies::{Cost, Load, Policy, Setting, Uncopied};
use serde::Serialize;

use crate::api::{self, DeviceCopying, TenantStatus, Usability, client};
use crate::config::EngineName;
use crate::process::TenantName;
use crate::process::outcome::Ending;

#[derive(Serialize)]
pub struct Watched {
    /// The one in force.
    #[serde(serialize_with = "as_text")]
    pub policy: Policy,
    pub load: Load,
    /// The cycles for the whole load.
    pub cost: Cost,
    #[serde(skip)]
    pub setting: Setting,
    /// The devices that have mapped buffers in place. Their counts cover only the time of the watch.
    #[serde(skip)]
    pub in_place: Vec<DeviceCopying>,
}

pub fn as_text<S: serde::Serializer>(policy: &Policy, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(policy)
}

impl Watched {
    pub fn per_second(&self, amount: f64) -> f64 {
        amount * 1000.0 / self.load.milliseconds.max(1) as f64
    }

    pub fn mebibytes(&self) -> f64 {
        self.load.bytes() / f64::from(1 << 20)
    }
}

async fn status(name: &TenantName) -> anyhow::Result<TenantStatus> {
    client::get(name, api::STATUS, client::PATIENCE).await
}

async fn copying(name: &TenantName) -> anyhow::Result<Vec<DeviceCopying>> {
    let policies: Vec<Usability> = client::get(name, api::POLICIES, client::PATIENCE).await?;
    let devices = policies.into_iter().map(|it| it.devices).find(|it| !it.is_empty());
    Ok(devices.unwrap_or_default())
}

/// Keeps the devices whose count of maps in place has grown, with that growth.
fn in_place_since(
    mut devices: Vec<DeviceCopying>,
    earlier: &[DeviceCopying],
) -> Vec<DeviceCopying> {
    devices.retain_mut(|device| {
        let earlier = earlier.iter().find(|it| it.host_address == device.host_address);
        let count = &mut device.copying.maps_in_place;
        *count = count.saturating_sub(earlier.map_or(0, |it| it.copying.maps_in_place));
        *count > 0
    });
    devices
}

pub async fn watch(name: &TenantName, time: Duration) -> anyhow::Result<Watched> {
    let (TenantStatus { engine, protection, .. }, end) =
        (status(name).await?, tokio::time::Instant::now() + time);
    let Some(policy) = &protection.policy_in_force else {
        let reason = protection.reason.unwrap_or_default();
        return Err(Ending::Refused.because(format!("{name} has no policy in force: {reason}")));
    };
    let before: Load = client::get(name, api::LOAD, client::PATIENCE).await?;
    let devices_before = copying(name).await?;
    tokio::time::sleep_until(end).await;
    let after: Load = client::get(name, api::LOAD, client::PATIENCE).await?;
    let devices = copying(name).await?;
    let is_same = status(name).await?.protection.host.switches == protection.host.switches;
    let load = after.since(&before).filter(|_| is_same);
    let load = load.with_context(|| {
        format!("{name} has switched, rebooted or lost a NIC meanwhile; try again")
    })?;
    let setting = Setting {
        has_profiles: protection.devices.iter().all(|device| device.profile.is_some()),
        is_over_vfio_user: engine != EngineName::Embedded.name(),
        uncopied: Uncopied::of(&Vec::from_iter(devices.iter().map(|it| &it.copying))),
    };
    let policy: Policy = policy.parse()?;
    let in_place = in_place_since(devices, &devices_before);
    Ok(Watched { cost: policy.cost_of(&load, setting), policy, load, setting, in_place })
}
