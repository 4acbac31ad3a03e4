//! Switching a tenant's policy, for good or for a trial.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::{Iommu, Outcome};
use ringfence_policies::{POLICIES, Policy, Way};
use serde::{Deserialize, Serialize};

use super::status::{DeviceCopying, TrialStatus, Usability};
use super::{DEFAULT_TIMEOUT_MS, Failure, MAX_TIMEOUT_MS, Tenant};
use crate::config::values::MAX_TRIAL;

const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SetPolicy {
    pub policy: String,
    #[serde(default)]
    pub dry_run: bool,
    pub timeout_ms: Option<u64>,
    /// The tenant goes back to its present policy after this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_ms: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct Switched {
    pub from: String,
    pub to: String,
    /// How the switch would go, after a dry run that fits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<Way>,
    /// How the tenant will go back at the end of a trial.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub way_back: Option<Way>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

struct Trial {
    back_to: Policy,
    ends: Instant,
    failure: Option<String>,
}

#[derive(Default)]
pub(super) struct Switching {
    /// Held for a whole switch, so that the end of a trial cannot undo a later choice.
    /// A snapshot, a move and a change of the devices hold it too.
    pub turn: Mutex<()>,
    trial: Mutex<Option<Trial>>,
}

fn refused(reason: impl ToString) -> Outcome {
    Outcome::Refused { reason: reason.to_string() }
}

impl Switching {
    pub fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.turn.lock();
        work()
    }

    pub fn trial(&self) -> Option<TrialStatus> {
        self.trial.lock().as_ref().map(|trial| TrialStatus {
            back_to: trial.back_to.to_string(),
            left_ms: trial.ends.saturating_duration_since(Instant::now()).as_millis() as u64,
            failure: trial.failure.clone(),
        })
    }

    /// The policy to go back to, if it is time.
    pub fn due(&self) -> Option<Policy> {
        self.trial
            .lock()
            .as_ref()
            .filter(|trial| trial.ends <= Instant::now())
            .map(|trial| trial.back_to.clone())
    }

    /// Blocks while it switches back. After a failure, the trial is due again a little later.
    pub fn end_trial(&self, iommu: &Iommu) {
        let Some((_turn, back_to)) =
            self.turn.try_lock().and_then(|turn| Some((turn, self.due()?)))
        else {
            return;
        };
        *self.trial.lock() = match iommu
            .go_back(back_to.clone(), Duration::from_millis(DEFAULT_TIMEOUT_MS))
        {
            Outcome::Done { pause_ms, .. } => {
                if pause_ms > 0 {
                    log::warn!(
                        "the trial is over, and the way back to {back_to} has paused the NICs for {pause_ms} ms"
                    );
                }
                None
            }
            Outcome::Refused { reason } | Outcome::TimedOut { reason } => {
                guest_warn!(
                    "the trial is over, but the tenant cannot go back to {back_to} yet: {reason}"
                );
                Some(Trial { back_to, ends: Instant::now() + RETRY_PAUSE, failure: Some(reason) })
            }
        };
    }

    /// Blocks while it switches, and fills in the ways of `switched`.
    fn switch(
        &self,
        iommu: &Iommu,
        policy: Policy,
        wish: &SetPolicy,
        switched: &mut Switched,
    ) -> anyhow::Result<Outcome> {
        let turn = (!wish.dry_run).then(|| self.turn.try_lock());
        anyhow::ensure!(
            !matches!(turn, Some(None)),
            "another switch is under way, or a snapshot or a move"
        );
        let earlier = self.trial.lock().as_ref().map(|trial| trial.back_to.clone());
        let back_to = wish.for_ms.map(|_| earlier.unwrap_or_else(|| iommu.policy()));
        switched.way_back =
            back_to.as_ref().map(|back| iommu.check_way_back(&policy, back)).transpose()?;
        if wish.dry_run {
            switched.switch = Some(iommu.forecast(&policy)?);
            return Ok(Outcome::Done { pause_ms: 0, kept_in_place: 0 });
        }
        let outcome = iommu
            .switch(policy, Duration::from_millis(wish.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS)));
        let ends = Instant::now() + Duration::from_millis(wish.for_ms.unwrap_or(0));
        match (&outcome, back_to) {
            (Outcome::Refused { .. }, _) | (Outcome::TimedOut { .. }, None) => {}
            // A switch that has timed out may still happen.
            (_, back_to) => {
                *self.trial.lock() = back_to.map(|back_to| Trial { back_to, ends, failure: None })
            }
        }
        Ok(outcome)
    }
}

/// Says which policies the tenant could switch to. It may wait for a request of the guest.
pub fn usability(tenant: &Tenant) -> Vec<Usability> {
    let iommu = tenant.engine.iommu();
    let usability = |definition| {
        let policy = Policy::new(definition);
        let forecast = iommu.forecast(&policy).map_err(|refusal| refusal.to_string());
        let devices =
            iommu.devices_under(&policy).into_iter().filter_map(DeviceCopying::of).collect();
        let (policy, usable) = (policy.to_string(), forecast.is_ok());
        Usability { policy, usable, switch: forecast.clone().ok(), reason: forecast.err(), devices }
    };
    POLICIES.iter().copied().map(usability).collect()
}

/// Blocks until the switch has ended or timed out.
pub fn set_policy(tenant: &Tenant, wish: &SetPolicy) -> Result<Switched, Failure> {
    for (key, time, most) in [
        ("timeout_ms", wish.timeout_ms, MAX_TIMEOUT_MS),
        ("for_ms", wish.for_ms, MAX_TRIAL.as_millis() as u64),
    ] {
        if time.is_some_and(|time| !(1..=most).contains(&time)) {
            return Err(Failure::bad_request(format!("{key} must be from 1 to {most}")));
        }
    }
    let (policy, iommu) =
        (wish.policy.parse::<Policy>().map_err(Failure::bad_request)?, tenant.engine.iommu());
    let (from, to) = (iommu.policy().to_string(), policy.to_string());
    let mut switched = Switched { from, to, switch: None, way_back: None, outcome: refused("") };
    let outcome = match tenant.switching.switch(&iommu, policy, wish, &mut switched) {
        Ok(Outcome::TimedOut { reason }) => Outcome::TimedOut { reason: tenant.why_late(&reason) },
        outcome => outcome.unwrap_or_else(refused),
    };
    Ok(Switched { outcome, ..switched })
}
