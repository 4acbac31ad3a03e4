//! Watching a tenant's load for a while.

use std::time::Duration;

use anyhow::Context;
use ringfence_policies::{Cost, Load, Policy, Setting};
use serde::Serialize;

use crate::control::api::{self, TenantStatus};
use crate::control::{TenantName, client};
use crate::flags::EngineName;
use crate::outcome::Ending;

#[derive(Serialize)]
pub struct Watched {
    /// The one in force.
    #[serde(serialize_with = "as_text")]
    pub policy: Policy,
    pub load: Load,
    /// In cycles, for the whole load.
    pub cost: Cost,
    #[serde(skip)]
    pub setting: Setting,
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

pub async fn watch(name: &TenantName, time: Duration) -> anyhow::Result<Watched> {
    let (TenantStatus { engine, protection, .. }, end) =
        (status(name).await?, tokio::time::Instant::now() + time);
    let Some(policy) = &protection.policy_in_force else {
        let reason = protection.reason.unwrap_or_default();
        return Err(Ending::Refused.because(format!("{name} has no policy in force: {reason}")));
    };
    let before: Load = client::get(name, api::LOAD, client::PATIENCE).await?;
    tokio::time::sleep_until(end).await;
    let after: Load = client::get(name, api::LOAD, client::PATIENCE).await?;
    let is_same = status(name).await?.protection.host.switches == protection.host.switches;
    let load = after.since(&before).filter(|_| is_same);
    let load = load.with_context(|| {
        format!("{name} has switched, rebooted or lost a NIC meanwhile; try again")
    })?;
    let setting = Setting {
        has_profiles: protection.devices.iter().all(|device| device.profile.is_some()),
        is_over_vfio_user: engine != EngineName::Embedded.name(),
    };
    let policy: Policy = policy.parse()?;
    Ok(Watched { cost: policy.cost_of(&load, setting), policy, load, setting })
}
