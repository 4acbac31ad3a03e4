//! ATTACH, DETACH and PROBE.

use super::{Domain, Domains};
use crate::iommu::groups::{Member, View};
use crate::iommu::{Refusal, probe};

impl Domains {
    fn find(&self, id: u32) -> Result<(usize, usize), Refusal> {
        self.position(|endpoint| endpoint.id == id && !endpoint.hidden)
            .ok_or(Refusal::NoEndpoint(id))
    }

    pub fn probe(&self, endpoint: u32, extension: bool) -> Result<Vec<u8>, Refusal> {
        let group = &self.groups[self.find(endpoint)?.0];
        let holes = group.container.limits().holes(self.input_range());
        let queued = group.members.iter().fold(!0, |all, it| all & it.endpoint.queued_access());
        Ok(probe::properties(&holes, extension.then_some((group.number, queued))))
    }

    pub fn attach(&mut self, id: u32, endpoint: u32, bypass: bool) -> Result<(), Refusal> {
        self.check_running()?;
        let (group, member) = self.find(endpoint)?;
        let domain = self.domains.entry(id).or_insert(Domain { bypass, ..Domain::default() });
        if domain.bypass != bypass {
            return Err(Refusal::Invalid("an attach's bypass flag differs from its domain's"));
        }
        self.move_member(group, member, Some(id))
    }

    pub fn detach(&mut self, id: u32, endpoint: u32) -> Result<(), Refusal> {
        self.check_running()?;
        let (group, member) = self.find(endpoint)?;
        if self.groups[group].members[member].domain != Some(id) {
            return Err(Refusal::Invalid("a detach names a domain that the endpoint is not in"));
        }
        self.move_member(group, member, None)
    }

    fn move_member(&mut self, group: usize, member: usize, to: Option<u32>) -> Result<(), Refusal> {
        let old_view = self.groups[group].view;
        let from = std::mem::replace(&mut self.groups[group].members[member].domain, to);
        let preferred = to.map(|_| self.view_for(&self.groups[group].members[member]));
        let mut result = self.settle(group, preferred);
        if result.is_err() {
            self.groups[group].members[member].domain = from;
            if let Err(refusal) = self.settle(group, Some(old_view)) {
                let reason = format!("an endpoint's old mappings could not be restored: {refusal}");
                result = self.checked(Err(Refusal::Halted(reason)));
            }
        }
        self.drop_unused_domains();
        result
    }

    pub(super) fn view_for(&self, member: &Member) -> View {
        match member.domain {
            Some(id) if self.domains.get(&id).is_some_and(|domain| domain.bypass) => View::AllRam,
            Some(id) => View::Domain(id),
            None if self.bypass || member.endpoint.hidden => View::AllRam,
            None => View::Blocked,
        }
    }

    /// Brings a group's container and gates in line with its members. It shows the `preferred`
    /// view if there is one, and else changes only if no member has a use for what it shows.
    pub(super) fn settle(&mut self, index: usize, preferred: Option<View>) -> Result<(), Refusal> {
        self.check_running()?;
        let group = &self.groups[index];
        let wanted: Vec<_> = group.members.iter().map(|member| self.view_for(member)).collect();
        let useful = |view: &View| *view != View::Blocked && wanted.contains(view);
        let mut candidates =
            preferred.into_iter().chain([group.view]).chain(wanted.iter().copied());
        let view = candidates.find(useful).unwrap_or(View::Blocked);

        if view != group.view || view == View::Blocked {
            let mappings = self.mappings_of(view);
            let result = self.groups[index].show(view, &mappings, &self.ram, &mut self.ledger);
            self.checked(result)?;
        }
        for (member, wanted) in self.groups[index].members.iter().zip(wanted) {
            member
                .endpoint
                .gate
                .set_open(wanted == view && view != View::Blocked && !member.quarantined);
        }
        Ok(())
    }
}
