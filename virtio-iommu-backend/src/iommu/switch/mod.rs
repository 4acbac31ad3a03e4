//! Moving a running tenant to another policy. `forecast` says whether and how it would go, and
//! `steps` follows the frontend through it. docs/protocol.md has the steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Condvar;
use ringfence_policies::{Policy, Way};

use super::status::{Outcome, Switching};
use super::{Iommu, Refusal};

mod forecast;
mod steps;

use forecast::Forecast;
pub use forecast::NO_FAULT_READER;

#[derive(Clone, PartialEq, Eq)]
enum Phase {
    Offered,
    Begun,
    /// The host takes the new policy's requests.
    Committed,
    /// The guest has gone back to the old policy, for this reason.
    Undone(String),
}

struct Pending {
    from: Policy,
    to: Policy,
    /// What the guest was running, which is not `from` if it had to fall back.
    was_in_force: Option<Policy>,
    way: Way,
    phase: Phase,
    /// Whether the switch only ends a trial.
    is_going_back: bool,
}

#[derive(Default)]
pub struct Switches {
    /// The number of the last offer.
    generation: u32,
    pending: Option<Pending>,
    last: Option<Outcome>,
    /// Whether a caller has yet to read `last`.
    awaited: bool,
    ended: Arc<Condvar>,
}

impl Switches {
    /// What the guest's configuration shows: 0 unless an offer stands.
    pub fn offered(&self) -> u32 {
        self.pending.as_ref().map_or(0, |_| self.generation)
    }

    pub fn target(&self) -> Option<&Policy> {
        self.pending.as_ref().map(|pending| &pending.to)
    }

    /// The two policies that the tenant may end up with.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.pending.iter().flat_map(|pending| [&pending.from, &pending.to])
    }

    pub fn way(&self) -> Option<Way> {
        self.pending.as_ref().map(|pending| pending.way)
    }

    pub fn is_draining(&self) -> bool {
        self.pending.as_ref().is_some_and(|it| it.way == Way::Drain && it.phase == Phase::Committed)
    }

    /// The policy that the guest is leaving, if it lacks any protection of the one that it goes to.
    /// That policy's buffers may still be there, so status names it until the switch ends.
    pub fn still_weaker(&self) -> Option<&Policy> {
        let Pending { was_in_force, to, phase, .. } = self.pending.as_ref()?;
        let (leaving, next) = match phase {
            Phase::Offered | Phase::Begun => return None,
            Phase::Committed => (was_in_force.as_ref()?, to),
            Phase::Undone(_) => (to, was_in_force.as_ref()?),
        };
        (!leaving.protects_as_well_as(next) || next.protects_as_well_as(leaving)).then_some(leaving)
    }

    pub fn status(&self) -> Option<Switching> {
        let Pending { from, to, .. } = self.pending.as_ref()?;
        Some(Switching { from: from.to_string(), to: to.to_string() })
    }
}

/// These methods wait for the request that is being served.
impl Iommu {
    /// How the tenant would get to this policy, or why it would not.
    pub fn forecast(&self, policy: &Policy) -> Result<Way, Refusal> {
        Forecast::new(&self.service.lock()).way_to(policy)
    }

    /// How the tenant would come back from this policy to that one. It fails if a driver could prevent that.
    pub fn check_way_back(&self, trial: &Policy, back: &Policy) -> Result<Way, Refusal> {
        Forecast::new(&self.service.lock()).check_way_back(trial, back)
    }

    /// Returns when the new policy's protection holds, or when it is clear that the old one stays.
    pub fn switch(&self, policy: Policy, timeout: Duration) -> Outcome {
        self.change_policy(policy, timeout, false)
    }

    /// Switches to the policy that was requested before a trial, with whatever the guest then falls back to.
    /// No operator has looked, so a quarantine stays.
    pub fn go_back(&self, policy: Policy, timeout: Duration) -> Outcome {
        self.change_policy(policy, timeout, true)
    }

    fn change_policy(&self, policy: Policy, timeout: Duration, is_going_back: bool) -> Outcome {
        let deadline = Instant::now() + timeout;
        let Some(mut service) = self.service.try_lock_until(deadline) else {
            let reason = format!("the host was busy pinning; {} stays in force", self.policy());
            return Outcome::TimedOut { reason };
        };
        let offered =
            Forecast::new(&service).check_switch(&policy, is_going_back).and_then(|leaves| {
                service.step(|switches, now| switches.open(now, policy, leaves, is_going_back));
                // Status has to show the switch while the host pins memory for it.
                service.publish();
                service.step(Switches::offer)
            });
        service.publish();
        if let Err(refusal) = offered {
            return Outcome::Refused { reason: refusal.to_string() };
        }
        service.switches.awaited = true;
        let ended = service.switches.ended.clone();
        ended.wait_while_until(&mut service, |it| it.switches.pending.is_some(), deadline);
        service.switches.awaited = false;
        let outcome =
            service.switches.last.take().unwrap_or_else(|| service.step(Switches::time_out));
        self.report_stopped(service);
        outcome
    }
}
