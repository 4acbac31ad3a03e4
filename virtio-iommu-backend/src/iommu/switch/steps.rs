//! A switch, from the offer to its end. Nothing changes before the commit. The new policy is
//! named only at the end, once nothing wider than it is left.

use ringfence_policies::{PAGE_SIZE, Policy, Reach, Way};

use super::forecast::holds_memory;
use super::{Pending, Phase, Switches};
use crate::iommu::domains::quarantine;
use crate::iommu::events::Event;
use crate::iommu::ledger::check_within;
use crate::iommu::service::Enforcement;
use crate::iommu::status::{Outcome, Switching};
use crate::iommu::{Refusal, wire};

const LEFT_BEHIND: Refusal = Refusal::Invalid("the guest left mappings of the old policy behind");

impl Switches {
    /// Opens a switch that has passed its forecast. `was_in_force` is the policy that the frontend has
    /// to leave, or `None` if the host can act alone.
    pub(super) fn open(
        &mut self,
        now: &Enforcement,
        to: Policy,
        was_in_force: Option<Policy>,
        is_going_back: bool,
    ) {
        let way = was_in_force.as_ref().map_or(Way::Live, |it| it.way_to(&to));
        let (from, phase) = (now.policy.clone(), Phase::Offered);
        self.pending = Some(Pending { from, to, was_in_force, way, phase, is_going_back });
    }

    /// Offers the open switch to the frontend, or carries it out if the host can act alone.
    pub(super) fn offer(&mut self, now: &mut Enforcement) -> Result<(), Refusal> {
        let Some(Pending { from, to, was_in_force, .. }) = &self.pending else { return Ok(()) };
        let (from, needs_guest) = (from.clone(), was_in_force.is_some());
        let switching = Switching { from: from.to_string(), to: to.to_string() };
        if !needs_guest
            && let Err(refusal) = now.adopt(to.clone()).and_then(|()| check_arrival(now))
        {
            self.pending = None;
            return now.adopt(from).and(Err(refusal));
        }
        now.domains.host.ledger.events.push(Event::SwitchStarted(switching));
        self.generation = self.generation.wrapping_add(1).max(1);
        self.last = None;
        match (&now.session.config_interrupt, needs_guest) {
            (Some(interrupt), true) => interrupt.signal(),
            _ => self.end_well(now, 0),
        }
        Ok(())
    }

    fn end(&mut self, now: &mut Enforcement, outcome: Outcome) {
        let Some((switching, pending)) = self.status().zip(self.pending.take()) else { return };
        if let Outcome::Done { .. } = outcome {
            now.domains.host.ledger.counters.switches += 1;
            if !pending.is_going_back {
                quarantine::lift(&mut now.domains);
            }
            now.at_switch = now.totals();
        }
        now.domains
            .host
            .ledger
            .events
            .push(Event::SwitchEnded { switching, outcome: outcome.clone() });
        self.last = Some(outcome);
        self.ended.notify_all();
    }

    fn end_well(&mut self, now: &mut Enforcement, pause_us: u64) {
        let kept_in_place = now.wider_buffers();
        self.end(now, Outcome::Done { pause_ms: pause_us / 1000, kept_in_place });
    }

    fn phase(&self) -> Option<&Phase> {
        self.pending.as_ref().map(|pending| &pending.phase)
    }

    fn enter(&mut self, phase: Phase) {
        if let Some(pending) = &mut self.pending {
            pending.phase = phase;
        }
    }

    fn has_yet_to_commit(&self) -> bool {
        matches!(self.phase(), Some(Phase::Offered | Phase::Begun))
    }

    pub(super) fn time_out(&mut self, now: &mut Enforcement) -> Outcome {
        let policy = &now.policy;
        let reason = match self.phase() {
            Some(Phase::Committed | Phase::Undone(_)) => format!(
                "the guest is on its way to {policy}, and has not finished; count only on what both policies stop"
            ),
            Some(Phase::Begun) => {
                format!("the guest stalled while it got ready; {policy} stays in force")
            }
            _ => format!("the guest did not answer; {policy} stays in force"),
        };
        let halted = now.domains.host.check_running().err().map(|refusal| refusal.to_string());
        let outcome = Outcome::TimedOut { reason: halted.unwrap_or(reason) };
        // Only the guest can undo a commit, so that switch stays open.
        if self.has_yet_to_commit() {
            self.end(now, outcome.clone());
        }
        outcome
    }

    /// A guest whose DMA is halted cannot commit, so nobody need wait for it.
    pub(in crate::iommu) fn refuse_if_halted(&mut self, now: &mut Enforcement) {
        if let Some(Err(halted)) =
            self.has_yet_to_commit().then(|| now.domains.host.check_running())
        {
            self.end(now, Outcome::Refused { reason: halted.to_string() });
        }
    }

    /// Ends the switch because the guest resets its IOMMU, which empties it.
    pub(in crate::iommu) fn abandon(&mut self, now: &mut Enforcement) {
        self.end(
            now,
            match self.phase() {
                Some(Phase::Committed) => Outcome::Done { pause_ms: 0, kept_in_place: 0 },
                _ => Outcome::Refused { reason: "the guest reset its IOMMU meanwhile".into() },
            },
        );
    }

    /// Follows a step of the frontend. Returns the policy that the guest is to run from now on, if the step has one.
    pub(in crate::iommu) fn follow(
        &mut self,
        now: &mut Enforcement,
        request: wire::Switch,
    ) -> Result<Option<Policy>, Refusal> {
        let wire::Switch { generation, step, value, .. } = request;
        let pending = self.pending.as_ref().filter(|_| generation == self.generation);
        let Pending { from, to, phase, .. } = pending.ok_or(Refusal::NoSwitch)?;
        let (from, to) = (from.clone(), to.clone());
        match (step, phase.clone()) {
            (wire::SWITCH_BEGIN, Phase::Offered) => {
                self.enter(Phase::Begun);
                return Ok(Some(to));
            }
            (wire::SWITCH_BUSY, Phase::Begun | Phase::Undone(_)) => {
                check_arrival(now)?;
                let member = now.domains.host.groups.at(value as u32);
                let reason = holds_memory(member.map_or("a device", |it| &it.endpoint.name));
                self.end(now, Outcome::Refused { reason });
            }
            (wire::SWITCH_COMMIT, Phase::Begun) => {
                if let Err(refusal) =
                    self.check_crossing(now, &to, value).and_then(|()| now.adopt(to))
                {
                    now.adopt(from)?;
                    self.end(now, Outcome::Refused { reason: refusal.to_string() });
                    return Err(refusal);
                }
                now.domains.host.ledger.last_refusal = None;
                self.enter(Phase::Committed);
            }
            (wire::SWITCH_UNDO, Phase::Committed) => {
                let cause = now.domains.host.ledger.last_refusal.as_deref();
                let cause = cause.unwrap_or("its NICs ran out of memory or addresses");
                let reason = format!("the guest could not start {to}: {cause}");
                self.check_crossing(now, &from, value)?;
                self.enter(Phase::Undone(reason));
                now.adopt(from)?;
            }
            (wire::SWITCH_END, Phase::Begun) => {
                let reason = format!("the guest's frontend cannot run {to}");
                self.end(now, Outcome::Refused { reason });
            }
            (wire::SWITCH_END, Phase::Committed) => {
                check_arrival(now)?;
                self.end_well(now, value);
            }
            (wire::SWITCH_END, Phase::Undone(reason)) => {
                check_arrival(now)?;
                self.end(now, Outcome::Refused { reason });
            }
            _ => return Err(Refusal::Invalid("a step of a switch is unknown or out of order")),
        }
        Ok(None)
    }

    /// Whether the host can take this policy's requests from now on, at COMMIT or UNDO.
    fn check_crossing(
        &self,
        now: &Enforcement,
        policy: &Policy,
        coherent_pages: u64,
    ) -> Result<(), Refusal> {
        let domains = &now.domains;
        let restarts = self.way() == Some(Way::Restart);
        let takes_maps = policy.definition.reach != Reach::Checked;
        if domains.has_map_queues()
            || restarts && domains.host.has_grants()
            || !takes_maps && domains.mappings().next().is_some()
            || !policy.maps_all_ram() && domains.has_bypass_domain()
        {
            return Err(LEFT_BEHIND);
        }
        // No drain could bring the tenant below this limit.
        check_within(coherent_pages.saturating_mul(PAGE_SIZE), policy.pin_limit(&now.resources()))
    }
}

/// Checks that nothing wider than the policy is left, and the tenant is within its limit.
fn check_arrival(now: &mut Enforcement) -> Result<(), Refusal> {
    if !now.policy.maps_all_ram() && now.domains.mappings().any(|it| it.is_wholesale) {
        return Err(LEFT_BEHIND);
    }
    now.take_pin_limit()
}
