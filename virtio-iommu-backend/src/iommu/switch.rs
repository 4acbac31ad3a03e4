//! Moving a running tenant to another policy. The host offers it; the frontend begins, stops its
//! drivers and empties its domains, commits, and ends when the drivers run again. Nothing changes
//! here before the commit.

use std::time::{Duration, Instant};

use ringfence_policies::{Guest, OnFault, Policy};
use serde::{Deserialize, Serialize};

use super::events::Event;
use super::service::Service;
use super::status::Switching;
use super::{Iommu, Refusal, wire};
use crate::ram;

pub const NO_FAULT_READER: &str = "on_fault needs the host's kernel log, which this tenant cannot read; start ringfence-faults.service, or use on_fault=log";

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "outcome", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// `pause_ms` is from the stop of the guest's NICs until their links were back.
    Done {
        pause_ms: u64,
    },
    /// The old policy stays.
    Refused {
        reason: String,
    },
    TimedOut {
        reason: String,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Offered,
    Begun,
    Committed,
}

struct Pending {
    from: Policy,
    to: Policy,
    phase: Phase,
    /// Why the guest went back to the old policy after it had committed.
    undone: Option<String>,
}

#[derive(Default)]
pub struct Switches {
    /// Of the last offer.
    generation: u32,
    pending: Option<Pending>,
    last: Option<Outcome>,
    /// Whether a caller has yet to read `last`.
    awaited: bool,
}

impl Switches {
    /// What the guest's configuration shows: 0 unless an offer stands.
    pub fn offered(&self) -> u32 {
        self.pending.as_ref().map_or(0, |_| self.generation)
    }

    pub fn target(&self) -> Option<&Policy> {
        self.pending.as_ref().map(|pending| &pending.to)
    }

    pub fn status(&self) -> Option<Switching> {
        let Pending { from, to, .. } = self.pending.as_ref()?;
        Some(Switching { from: from.to_string(), to: to.to_string() })
    }
}

impl Iommu {
    /// Why the tenant could not have this policy, if it could not.
    pub fn check_policy(&self, policy: &Policy) -> Result<(), Refusal> {
        self.service.lock().check_switch(policy)
    }

    /// Returns when the old protection is gone from the host IOMMU, or when it is clear that it stays.
    pub fn switch(&self, policy: Policy, timeout: Duration) -> Outcome {
        let mut service = self.service.lock();
        if let Err(refusal) = service.offer(policy) {
            return Outcome::Refused { reason: refusal.to_string() };
        }
        service.switches.awaited = true;
        let (ended, deadline) = (service.switch_ended.clone(), Instant::now() + timeout);
        ended.wait_while_until(&mut service, |it| it.switches.pending.is_some(), deadline);
        service.switches.awaited = false;
        service.switches.last.take().unwrap_or_else(|| service.time_out())
    }
}

impl Service {
    fn check_switch(&self, policy: &Policy) -> Result<(), Refusal> {
        let unfit = |why: &str| Err(Refusal::Unfit(why.into()));
        if self.switches.pending.is_some() || self.switches.awaited {
            return unfit("another switch is under way");
        }
        if self.domains.has_bypass_domain() && !policy.definition.maps_all_ram {
            return unfit("the guest bypasses its IOMMU; boot it without iommu.passthrough");
        }
        self.domains.check_endpoints(policy)?;
        if self.domains.has_endpoints() {
            let ram = self.domains.ram();
            let fit = policy.check_fit(&self.resources(), ram::size(ram), ram::end(ram));
            fit.map_err(|error| Refusal::Unfit(error.to_string()))?;
        }
        if policy.settings.on_fault != OnFault::Log && !self.hears_faults {
            return unfit(NO_FAULT_READER);
        }
        let would_be = policy.in_force_for(self.guest);
        match (self.guest, would_be.reason) {
            (_, _) if *policy == self.policy => Ok(()),
            (Guest::Frontend { .. }, None) if !self.can_switch => {
                unfit("the guest's frontend cannot switch")
            }
            (_, None) => Ok(()),
            // Its DMA is blocked either way, until it loads the frontend.
            (Guest::NoDriver, _)
                if self.in_force().policy.is_none() || !self.domains.has_endpoints() =>
            {
                Ok(())
            }
            (Guest::NoDriver, _) => {
                unfit("the guest has no frontend, and would lose its devices; load ringfence.ko")
            }
            (_, Some(reason)) => unfit(reason),
        }
    }

    fn offer(&mut self, to: Policy) -> Result<(), Refusal> {
        self.check_switch(&to)?;
        let from = self.policy.clone();
        let changes = to.in_force_for(self.guest).policy != from.in_force_for(self.guest).policy;
        let needs_guest = matches!(self.guest, Guest::Frontend { .. }) && changes;
        if !needs_guest {
            self.adopt(to.clone()).or_else(|refusal| self.adopt(from.clone()).and(Err(refusal)))?;
            self.domains.lift_quarantine();
        }
        let switching = Switching { from: from.to_string(), to: to.to_string() };
        self.domains.ledger.events.push(Event::SwitchStarted(switching));
        self.switches.generation = self.switches.generation.wrapping_add(1).max(1);
        self.switches.pending = Some(Pending { from, to, phase: Phase::Offered, undone: None });
        self.switches.last = None;
        match (&self.config_interrupt, needs_guest) {
            (Some(interrupt), true) => interrupt.signal(),
            _ => self.end_switch(Outcome::Done { pause_ms: 0 }),
        }
        Ok(())
    }

    fn adopt(&mut self, policy: Policy) -> Result<(), Refusal> {
        self.domains.ledger.pin_limit = policy.pin_limit(&self.resources());
        let without_driver = self.guest == Guest::NoDriver;
        let bypass = policy.definition.maps_all_ram && (without_driver || self.domains.bypass());
        self.policy = policy;
        self.retrap()?;
        self.domains.set_bypass(bypass)?;
        let ledger = &self.domains.ledger;
        ledger
            .pin_limit
            .filter(|limit| ledger.pinned > *limit)
            .map_or(Ok(()), |it| Err(Refusal::PinLimit(it)))
    }

    fn end_switch(&mut self, outcome: Outcome) {
        let Some(switching) = self.switches.status() else { return };
        self.switches.pending = None;
        if let Outcome::Done { .. } = outcome {
            self.domains.ledger.counters.switches += 1;
        }
        self.domains.ledger.events.push(Event::SwitchEnded { switching, outcome: outcome.clone() });
        self.switches.last = Some(outcome);
        self.switch_ended.notify_all();
    }

    fn time_out(&mut self) -> Outcome {
        let (policy, phase) = (&self.policy, self.switches.pending.as_ref().map(|it| it.phase));
        let reason = match phase {
            Some(Phase::Committed) => {
                format!("{policy} is in force, but the guest has not restarted its devices")
            }
            Some(Phase::Begun) => {
                format!("the guest stalled while it stopped its devices; {policy} stays in force")
            }
            _ => format!("the guest did not answer; {policy} stays in force"),
        };
        let outcome = Outcome::TimedOut { reason: self.domains.halt().unwrap_or(reason) };
        // Only the guest can undo a commit, so that switch stays open.
        if phase != Some(Phase::Committed) {
            self.end_switch(outcome.clone());
        }
        outcome
    }

    /// A guest whose DMA is halted cannot commit, so nobody need wait for it.
    pub(super) fn refuse_switch_if_halted(&mut self) {
        let is_open = self.switches.pending.as_ref().is_some_and(|it| it.phase != Phase::Committed);
        if let (true, Some(reason)) = (is_open, self.domains.halt()) {
            self.end_switch(Outcome::Refused { reason });
        }
    }

    /// For when the guest resets its IOMMU.
    pub(super) fn abandon_switch(&mut self) {
        self.end_switch(match &self.switches.pending {
            Some(Pending { phase: Phase::Committed, undone: None, .. }) => {
                Outcome::Done { pause_ms: 0 }
            }
            _ => Outcome::Refused { reason: "the guest reset its IOMMU meanwhile".into() },
        });
    }

    /// Returns the policy that the guest is to run from now on, if the step has one.
    pub(super) fn step_switch(&mut self, request: wire::Switch) -> Result<Option<Policy>, Refusal> {
        let wire::Switch { generation, step, value, .. } = request;
        let pending =
            self.switches.pending.as_mut().filter(|_| generation == self.switches.generation);
        let pending = pending.ok_or(Refusal::NoSwitch)?;
        match (step, pending.phase) {
            (wire::SWITCH_BEGIN, Phase::Offered) => {
                pending.phase = Phase::Begun;
                return Ok(Some(pending.to.clone()));
            }
            (wire::SWITCH_BUSY, Phase::Begun) => {
                let device = self.domains.name_of(value as u32).unwrap_or("a device");
                let reason = format!(
                    "the driver of {device} holds DMA memory that it cannot be made to give up"
                );
                self.end_switch(Outcome::Refused { reason });
            }
            (wire::SWITCH_COMMIT, Phase::Begun) => {
                let (from, to) = (pending.from.clone(), pending.to.clone());
                if let Err(refusal) = self.commit(to, value) {
                    self.adopt(from)?;
                    self.end_switch(Outcome::Refused { reason: refusal.to_string() });
                    return Err(refusal);
                }
                self.switches.pending.iter_mut().for_each(|it| it.phase = Phase::Committed);
                self.domains.lift_quarantine();
            }
            (wire::SWITCH_UNDO, Phase::Committed) if pending.undone.is_none() => {
                let cause = self
                    .domains
                    .ledger
                    .last_refusal
                    .as_deref()
                    .unwrap_or("its NICs ran out of memory or addresses");
                pending.undone = Some(format!("the guest could not start {}: {cause}", pending.to));
                let from = pending.from.clone();
                self.commit(from, value)?;
            }
            (wire::SWITCH_END, Phase::Committed) => {
                let refused = pending.undone.take().map(|reason| Outcome::Refused { reason });
                self.end_switch(refused.unwrap_or(Outcome::Done { pause_ms: value / 1000 }));
            }
            _ => return Err(Refusal::Invalid("a step of a switch is unknown or out of order")),
        }
        Ok(None)
    }

    fn commit(&mut self, policy: Policy, coherent_pages: u64) -> Result<(), Refusal> {
        let kept = if policy.definition.checks_descriptors { 0 } else { coherent_pages };
        if !self.domains.holds_only(kept) {
            return Err(Refusal::Invalid("the guest left mappings of the old policy behind"));
        }
        self.domains.ledger.last_refusal = None;
        self.adopt(policy)
    }
}
