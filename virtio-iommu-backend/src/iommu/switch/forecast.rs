//! Whether a tenant can have another policy, and what its guest would notice.

use std::sync::atomic::Ordering::Relaxed;

use ringfence_policies::{Guest, OnFault, Policy, Way};

use crate::iommu::ledger::check_within;
use crate::iommu::request::Follows;
use crate::iommu::service::{ASLEEP, Service};
use crate::iommu::{Refusal, spare};
use crate::ram;

pub const NO_FAULT_READER: &str = "on_fault needs the host's kernel log, which this tenant cannot read; start ringfence-faults.service, or use on_fault=log";

fn unfit(why: impl ToString) -> Refusal {
    Refusal::Unfit(why.to_string())
}

pub(super) fn holds_memory(device: &str) -> String {
    format!("the driver of {device} holds DMA memory that it cannot be made to give up")
}

impl Service {
    fn check_host(&self, policy: &Policy) -> Result<(), Refusal> {
        let (groups, limits) = (&self.domains.groups, &self.board.limits);
        limits.admit(policy).map_err(unfit)?;
        self.check_balloon_allows(policy)?;
        if self.domains.has_bypass_domain() && !policy.maps_all_ram() {
            return Err(unfit("the guest bypasses its IOMMU; boot it without iommu.passthrough"));
        }
        groups.members().try_for_each(|member| member.endpoint.trapping_for(policy).map(drop))?;
        if !groups.is_empty() {
            let ram = self.domains.ram();
            policy.check_fit(&self.resources(), ram::size(ram), ram::end(ram)).map_err(unfit)?;
            let spare = self.domains.ledger.spare_memory.as_ref().filter(|_| policy.maps_all_ram());
            spare::check_room(spare, ram, 0..u64::MAX)?;
        }
        match policy.settings.on_fault == OnFault::Log || self.board.hears_faults.load(Relaxed) {
            true => Ok(()),
            false => Err(unfit(NO_FAULT_READER)),
        }
    }

    fn check_guest(&self, policy: &Policy, may_fall_back: bool) -> Result<(), Refusal> {
        match (self.guest, self.would_get(policy).reason) {
            (_, _) if *policy == self.policy => Ok(()),
            _ if self.is_asleep() => Err(unfit(ASLEEP)),
            (_, None) => Ok(()),
            _ if may_fall_back => Ok(()),
            // The guest's DMA is blocked either way, until it loads the frontend.
            (Guest::NoDriver, _)
                if self.in_force().policy.is_none() || self.domains.groups.is_empty() =>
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
        let has_frontend = matches!(self.guest, Guest::Frontend { .. });
        let from = self.would_get(&self.policy).policy.filter(|_| has_frontend)?;
        let (to, resources) = (self.would_get(policy).policy?, self.resources());
        let seen = |it: &Policy| {
            let has_cap = it.definition.keeps_pages();
            // A frontend that would restart its NICs for it does not know this number.
            let most = (self.follows == Some(Follows::Live)).then(|| it.most_granules(&resources));
            (it.as_the_guest_runs_it(), has_cap.then(|| (it.cache_granules(&resources), most)))
        };
        let must_shed = self.domains.ledger.check_pinned(0, to.pin_limit(&resources)).is_err();
        (seen(&from) != seen(&to) || must_shed).then_some(from)
    }

    /// All that the host can know for certain. Returns the policy that the frontend has to leave.
    pub(super) fn check_switch(
        &self,
        policy: &Policy,
        may_fall_back: bool,
    ) -> Result<Option<Policy>, Refusal> {
        if self.switches.pending.is_some() || self.switches.awaited {
            return Err(unfit("another switch is under way"));
        }
        self.check_host(policy)?;
        self.check_guest(policy, may_fall_back)?;
        match self.frontend_leaves(policy) {
            Some(_) if self.follows.is_none() => Err(unfit("the guest's frontend cannot switch")),
            from => Ok(from),
        }
    }

    pub(super) fn check_way_back(&self, trial: &Policy, back: &Policy) -> Result<Way, Refusal> {
        let holding = self.domains.groups.iter().filter(|group| !group.holdings.lasting.is_empty());
        match holding.flat_map(|group| &group.members).next() {
            Some(member) if !trial.must_go_for(back).is_empty() => Err(unfit(format!(
                "there might be no way back: {}",
                holds_memory(&member.endpoint.name)
            ))),
            _ if !matches!(self.guest, Guest::Frontend { .. }) => Ok(Way::Live),
            _ if self.follows == Some(Follows::ByRestart) => Ok(Way::Restart),
            _ => Ok(self.would_get(back).policy.map_or(Way::Live, |back| trial.way_to(&back))),
        }
    }

    /// A forecast adds the frontend's last word on its drivers, which a real switch asks for afresh.
    pub(super) fn forecast(&self, policy: &Policy) -> Result<Way, Refusal> {
        let Some(from) = self.check_switch(policy, false)? else { return Ok(Way::Live) };
        // Such a policy keeps nothing idle, so all that is pinned is in use.
        if !from.maps_all_ram() && !from.definition.keeps_pages() {
            check_within(self.domains.ledger.pinned, policy.pin_limit(&self.resources()))?;
        }
        let (must_go, groups) = (from.must_go_for(policy), &self.domains.groups);
        let holding = groups.iter().filter(|group| group.holdings.lasting.intersects(must_go));
        match (holding.flat_map(|group| &group.members).next(), self.follows) {
            (Some(member), _) => Err(unfit(holds_memory(&member.endpoint.name))),
            (None, Some(Follows::ByRestart)) => Ok(Way::Restart),
            (None, _) => Ok(from.way_to(policy)),
        }
    }
}
