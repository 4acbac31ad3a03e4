//! Whether a tenant can have another policy, and what its guest would notice.

use std::sync::atomic::Ordering::Relaxed;

use ringfence_policies::{Guest, OnFault, Policy, Way};

use crate::iommu::ledger::check_within;
use crate::iommu::service::{ASLEEP, Enforcement, Service};
use crate::iommu::{Refusal, spare};
use crate::ram;

pub const NO_FAULT_READER: &str = "on_fault needs the host's kernel log, which this tenant cannot read; start ringfence-faults.service, or use on_fault=log";

fn unfit(why: impl ToString) -> Refusal {
    Refusal::Unfit(why.to_string())
}

pub(super) fn holds_memory(device: &str) -> String {
    format!("the driver of {device} holds DMA memory that it cannot be made to give up")
}

/// The checks of a switch. They change nothing.
pub struct Forecast<'a> {
    service: &'a Service,
    now: &'a Enforcement,
}

impl<'a> Forecast<'a> {
    pub fn new(service: &'a Service) -> Self {
        Self { service, now: &service.enforcement }
    }

    fn check_host(&self, policy: &Policy) -> Result<(), Refusal> {
        let (groups, limits) = (&self.now.domains.host.groups, &self.now.limits);
        limits.admit(policy).map_err(unfit)?;
        self.service.balloon.check_allows(policy)?;
        if self.now.domains.has_bypass_domain() && !policy.maps_all_ram() {
            return Err(unfit("the guest bypasses its IOMMU; boot it without iommu.passthrough"));
        }
        groups.members().try_for_each(|member| member.endpoint.trapping_for(policy).map(drop))?;
        if !groups.is_empty() {
            let ram = &self.now.domains.host.ram;
            policy
                .check_fit(&self.now.resources(), ram::size(ram), ram::end(ram))
                .map_err(unfit)?;
            let spare = self
                .now
                .domains
                .host
                .ledger
                .spare_memory
                .as_ref()
                .filter(|_| policy.maps_all_ram());
            spare::check_room(spare, ram, 0..u64::MAX)?;
        }
        match policy.settings.on_fault == OnFault::Log
            || self.service.board.hears_faults.load(Relaxed)
        {
            true => Ok(()),
            false => Err(unfit(NO_FAULT_READER)),
        }
    }

    fn check_guest(&self, policy: &Policy, may_fall_back: bool) -> Result<(), Refusal> {
        match (self.now.session.guest, self.now.would_get(policy).reason) {
            (_, _) if *policy == self.now.policy => Ok(()),
            _ if self.now.is_asleep() => Err(unfit(ASLEEP)),
            (_, None) => Ok(()),
            _ if may_fall_back => Ok(()),
            // The guest's DMA is blocked either way, until it loads the frontend.
            (Guest::NoDriver, _)
                if self.now.in_force().policy.is_none()
                    || self.now.domains.host.groups.is_empty() =>
            {
                Ok(())
            }
            (Guest::NoDriver, _) => Err(unfit(
                "the guest has no frontend, and would lose its devices; load ringfence.ko",
            )),
            (_, Some(reason)) => Err(unfit(reason)),
        }
    }

    /// The policy that the frontend has to leave for this one. `None` if the host can act alone.
    fn frontend_leaves(&self, policy: &Policy) -> Option<Policy> {
        let from = self
            .now
            .would_get(&self.now.policy)
            .policy
            .filter(|_| self.now.session.has_frontend())?;
        let (to, resources) = (self.now.would_get(policy).policy?, self.now.resources());
        let seen = |it: &Policy| {
            // A frontend that cannot switch never hears of a new ceiling.
            let most = || self.now.session.can_switch.then(|| it.most_granules(&resources));
            let caps = || (it.cache_granules(&resources), most());
            (it.as_the_guest_runs_it(), it.definition.keeps_pages.then(caps))
        };
        let must_shed =
            self.now.domains.host.ledger.check_pinned(0, to.pin_limit(&resources)).is_err();
        (seen(&from) != seen(&to) || must_shed).then_some(from)
    }

    /// Checks all that the host can know for certain. Returns the policy that the frontend has to leave.
    pub(super) fn check_switch(
        &self,
        policy: &Policy,
        may_fall_back: bool,
    ) -> Result<Option<Policy>, Refusal> {
        if self.service.switches.pending.is_some() || self.service.switches.awaited {
            return Err(unfit("another switch is under way"));
        }
        self.check_host(policy)?;
        self.check_guest(policy, may_fall_back)?;
        match self.frontend_leaves(policy) {
            Some(_) if !self.now.session.can_switch => {
                Err(unfit("the guest's frontend cannot switch"))
            }
            from => Ok(from),
        }
    }

    pub(super) fn check_way_back(&self, trial: &Policy, back: &Policy) -> Result<Way, Refusal> {
        let holding =
            self.now.domains.host.groups.iter().filter(|group| !group.holdings.lasting.is_empty());
        match holding.flat_map(|group| &group.members).next() {
            Some(member) if !trial.must_go_for(back).is_empty() => Err(unfit(format!(
                "there might be no way back: {}",
                holds_memory(&member.endpoint.name)
            ))),
            _ if !self.now.session.has_frontend() => Ok(Way::Live),
            _ => Ok(self.now.would_get(back).policy.map_or(Way::Live, |back| trial.way_to(&back))),
        }
    }

    /// A forecast adds the frontend's last word on its drivers, which a real switch asks for afresh.
    pub(super) fn way_to(&self, policy: &Policy) -> Result<Way, Refusal> {
        let Some(from) = self.check_switch(policy, false)? else { return Ok(Way::Live) };
        // Such a policy keeps nothing idle, so all that is pinned is in use.
        if !from.maps_all_ram() && !from.definition.keeps_pages {
            check_within(
                self.now.domains.host.ledger.pinned,
                policy.pin_limit(&self.now.resources()),
            )?;
        }
        let (must_go, groups) = (from.must_go_for(policy), &self.now.domains.host.groups);
        let holding = groups.iter().filter(|group| group.holdings.lasting.intersects(must_go));
        match holding.flat_map(|group| &group.members).next() {
            Some(member) => Err(unfit(holds_memory(&member.endpoint.name))),
            None => Ok(from.way_to(policy)),
        }
    }
}
