//! A switch, from the offer to its end. Nothing changes before the commit. The new policy is
//! named only at the end, once nothing wider than it is left.

use ringfence_policies::{Guest, PAGE_SIZE, Policy, Reach, Way};

use super::forecast::holds_memory;
use super::{Pending, Phase};
use crate::iommu::events::Event;
use crate::iommu::ledger::check_within;
use crate::iommu::service::Service;
use crate::iommu::status::{Outcome, Switching};
use crate::iommu::{Refusal, wire};

const LEFT_BEHIND: Refusal = Refusal::Invalid("the guest left mappings of the old policy behind");

impl Service {
    pub(super) fn offer(&mut self, to: Policy, is_going_back: bool) -> Result<(), Refusal> {
        let (was_in_force, from) = (self.check_switch(&to, is_going_back)?, self.policy.clone());
        self.switches.is_going_back = is_going_back;
        let needs_guest = was_in_force.is_some();
        let way = was_in_force.as_ref().map_or(Way::Live, |it| it.way_to(&to));
        let switching = Switching { from: from.to_string(), to: to.to_string() };
        let phase = Phase::Offered;
        self.switches.pending =
            Some(Pending { from: from.clone(), to: to.clone(), was_in_force, way, phase });
        if !needs_guest {
            self.publish();
            if let Err(refusal) = self.adopt(to).and_then(|()| self.check_arrival()) {
                self.switches.pending = None;
                return self.adopt(from).and(Err(refusal));
            }
        }
        self.domains.ledger.events.push(Event::SwitchStarted(switching));
        self.switches.generation = self.switches.generation.wrapping_add(1).max(1);
        self.switches.last = None;
        match (&self.config_interrupt, needs_guest) {
            (Some(interrupt), true) => interrupt.signal(),
            _ => self.end_switch(self.done(0)),
        }
        Ok(())
    }

    /// A limit below what is pinned now has to wait, or it would fail maps that the guest needs.
    fn adopt(&mut self, policy: Policy) -> Result<(), Refusal> {
        let bypass = self.guest == Guest::NoDriver || self.domains.bypass();
        self.policy = policy;
        let _ = self.take_pin_limit();
        self.retrap()?;
        self.domains.set_reach(self.policy.definition.reach, bypass)
    }

    fn done(&self, pause_us: u64) -> Outcome {
        Outcome::Done { pause_ms: pause_us / 1000, kept_in_place: self.wider_buffers() }
    }

    fn end_switch(&mut self, outcome: Outcome) {
        let Some(switching) = self.switches.status() else { return };
        self.switches.pending = None;
        if let Outcome::Done { .. } = outcome {
            self.domains.ledger.counters.switches += 1;
            if !self.switches.is_going_back {
                self.domains.lift_quarantine();
            }
            self.at_switch = self.totals();
        }
        self.domains.ledger.events.push(Event::SwitchEnded { switching, outcome: outcome.clone() });
        self.switches.last = Some(outcome);
        if self.balloon.config.is_some() {
            self.tell_of_memory();
        }
        self.publish();
        self.switches.ended.notify_all();
    }

    fn phase(&self) -> Option<&Phase> {
        self.switches.pending.as_ref().map(|pending| &pending.phase)
    }

    fn enter(&mut self, phase: Phase) {
        if let Some(pending) = &mut self.switches.pending {
            pending.phase = phase;
        }
    }

    fn has_yet_to_commit(&self) -> bool {
        matches!(self.phase(), Some(Phase::Offered | Phase::Begun))
    }

    pub(super) fn time_out(&mut self) -> Outcome {
        let policy = &self.policy;
        let reason = match self.phase() {
            Some(Phase::Committed | Phase::Undone(_)) => format!(
                "the guest is on its way to {policy}, and has not finished; count only on what both policies stop"
            ),
            Some(Phase::Begun) => {
                format!("the guest stalled while it got ready; {policy} stays in force")
            }
            _ => format!("the guest did not answer; {policy} stays in force"),
        };
        let halted = self.domains.check_running().err().map(|refusal| refusal.to_string());
        let outcome = Outcome::TimedOut { reason: halted.unwrap_or(reason) };
        // Only the guest can undo a commit, so that switch stays open.
        if self.has_yet_to_commit() {
            self.end_switch(outcome.clone());
        }
        outcome
    }

    /// A guest whose DMA is halted cannot commit, so nobody need wait for it.
    pub(in crate::iommu) fn refuse_switch_if_halted(&mut self) {
        if let Some(Err(halted)) = self.has_yet_to_commit().then(|| self.domains.check_running()) {
            self.end_switch(Outcome::Refused { reason: halted.to_string() });
        }
    }

    /// For when the guest resets its IOMMU, which empties it.
    pub(in crate::iommu) fn abandon_switch(&mut self) {
        self.end_switch(match self.phase() {
            Some(Phase::Committed) => Outcome::Done { pause_ms: 0, kept_in_place: 0 },
            _ => Outcome::Refused { reason: "the guest reset its IOMMU meanwhile".into() },
        });
    }

    /// Returns the policy that the guest is to run from now on, if the step has one.
    pub(in crate::iommu) fn step_switch(
        &mut self,
        request: wire::Switch,
    ) -> Result<Option<Policy>, Refusal> {
        let wire::Switch { generation, step, value, .. } = request;
        let pending =
            self.switches.pending.as_ref().filter(|_| generation == self.switches.generation);
        let Pending { from, to, phase, .. } = pending.ok_or(Refusal::NoSwitch)?;
        let (from, to) = (from.clone(), to.clone());
        match (step, phase.clone()) {
            (wire::SWITCH_BEGIN, Phase::Offered) => {
                self.enter(Phase::Begun);
                return Ok(Some(to));
            }
            (wire::SWITCH_BUSY, Phase::Begun | Phase::Undone(_)) => {
                self.check_arrival()?;
                let member = self.domains.groups.at(value as u32);
                let reason = holds_memory(member.map_or("a device", |it| &it.endpoint.name));
                self.end_switch(Outcome::Refused { reason });
            }
            (wire::SWITCH_COMMIT, Phase::Begun) => {
                if let Err(refusal) = self.check_crossing(&to, value).and_then(|()| self.adopt(to))
                {
                    self.adopt(from)?;
                    self.end_switch(Outcome::Refused { reason: refusal.to_string() });
                    return Err(refusal);
                }
                self.domains.ledger.last_refusal = None;
                self.enter(Phase::Committed);
            }
            (wire::SWITCH_UNDO, Phase::Committed) => {
                let cause = self.domains.ledger.last_refusal.as_deref();
                let cause = cause.unwrap_or("its NICs ran out of memory or addresses");
                let reason = format!("the guest could not start {to}: {cause}");
                self.check_crossing(&from, value)?;
                self.enter(Phase::Undone(reason));
                self.adopt(from)?;
            }
            (wire::SWITCH_END, Phase::Begun) => {
                let reason = format!("the guest's frontend cannot run {to}");
                self.end_switch(Outcome::Refused { reason });
            }
            (wire::SWITCH_END, Phase::Committed) => {
                self.check_arrival()?;
                self.end_switch(self.done(value));
            }
            (wire::SWITCH_END, Phase::Undone(reason)) => {
                self.check_arrival()?;
                self.end_switch(Outcome::Refused { reason });
            }
            _ => return Err(Refusal::Invalid("a step of a switch is unknown or out of order")),
        }
        Ok(None)
    }

    /// Whether the host can take this policy's requests from now on, at COMMIT or UNDO.
    fn check_crossing(&self, policy: &Policy, coherent_pages: u64) -> Result<(), Refusal> {
        let domains = &self.domains;
        let restarts = self.switches.way() == Some(Way::Restart);
        let takes_maps = policy.definition.reach != Reach::Checked;
        if domains.has_map_queues()
            || restarts && domains.has_grants()
            || !takes_maps && domains.mappings().next().is_some()
            || !policy.maps_all_ram() && domains.has_bypass_domain()
        {
            return Err(LEFT_BEHIND);
        }
        // No drain could bring the tenant below this limit.
        check_within(coherent_pages.saturating_mul(PAGE_SIZE), policy.pin_limit(&self.resources()))
    }

    /// Whether nothing wider than the policy is left, and the tenant is within its limit.
    fn check_arrival(&mut self) -> Result<(), Refusal> {
        if !self.policy.maps_all_ram() && self.domains.mappings().any(|it| it.is_wholesale) {
            return Err(LEFT_BEHIND);
        }
        self.take_pin_limit()
    }
}
