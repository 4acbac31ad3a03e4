//! ATTACH, DETACH and PROBE.

use ringfence_policies::Reach;

use super::{Domain, Domains};
use crate::iommu::groups::{Member, Mode};
use crate::iommu::{Refusal, probe, wire};

impl Domains {
    /// An endpoint that the guest can see.
    pub fn find(&self, id: u32) -> Result<(usize, usize), Refusal> {
        let member = self.groups.at(id).filter(|member| !member.endpoint.hidden);
        member.and_then(|it| self.groups.position(it.endpoint.id)).ok_or(Refusal::NoEndpoint(id))
    }

    pub fn probe(&self, endpoint: u32, extension: bool) -> Result<Vec<u8>, Refusal> {
        let group = &self.groups[self.find(endpoint)?.0];
        let holes = group.container.limits().holes(self.groups.input_range());
        let queued = match self.chooser_in(group) {
            Some(_) => wire::MAP_F_READ | wire::MAP_F_WRITE,
            None => group.members.iter().fold(!0, |all, it| all & it.endpoint.queued_access()),
        };
        Ok(probe::properties(&holes, extension.then_some((group.number, queued))))
    }

    pub fn attach(&mut self, id: u32, endpoint: u32, bypass: bool) -> Result<(), Refusal> {
        self.check_running()?;
        // The feature may have been agreed on under an earlier policy.
        if bypass && self.reach != Reach::AllRam {
            return Err(Refusal::Unsupported("this policy has no bypass domains"));
        }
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
        let old_mode = self.groups[group].mode();
        let from = std::mem::replace(&mut self.groups[group].members[member].domain, to);
        let preferred = to.map(|_| self.mode_for(&self.groups[group].members[member]));
        let mut result = self.settle(group, preferred);
        if result.is_err() {
            self.groups[group].members[member].domain = from;
            if let Err(refusal) = self.settle(group, Some(old_mode)) {
                let reason = format!("an endpoint's old mappings could not be restored: {refusal}");
                result = self.checked(Err(Refusal::Halted(reason)));
            }
        }
        self.drop_unused_domains();
        result
    }

    pub fn mode_for(&self, member: &Member) -> Mode {
        match member.domain {
            _ if member.is_withdrawn && self.reach != Reach::Checked => Mode::Blocked,
            Some(_) if self.barred.is_some() => Mode::Blocked,
            Some(id) if self.domains.get(&id).is_some_and(|domain| domain.bypass) => Mode::AllRam,
            Some(id) if self.reach == Reach::Checked => Mode::Checked(id),
            Some(id) => Mode::Mapped(id),
            None if self.bypass || member.endpoint.hidden => Mode::AllRam,
            None => Mode::Blocked,
        }
    }

    /// Brings a group's container and gates in line with its members. The group takes the
    /// `preferred` mode if there is one, and else keeps its own while any member has a use for it.
    pub(super) fn settle(&mut self, index: usize, preferred: Option<Mode>) -> Result<(), Refusal> {
        self.check_running()?;
        let group = &self.groups[index];
        let wanted: Vec<_> = group.members.iter().map(|member| self.mode_for(member)).collect();
        let useful = |mode: &Mode| *mode != Mode::Blocked && wanted.contains(mode);
        let mut candidates =
            preferred.into_iter().chain([group.mode()]).chain(wanted.iter().copied());
        let mode = candidates.find(useful).unwrap_or(Mode::Blocked);

        if mode != group.mode() || mode == Mode::Blocked {
            let mappings = self.mappings_of(mode);
            let result = self.groups[index].enter(mode, &mappings, &self.ram, &mut self.ledger);
            self.checked(result)?;
        }
        for (member, wanted) in self.groups[index].members.iter().zip(wanted) {
            member.gate.set_open(wanted == mode && mode != Mode::Blocked);
        }
        Ok(())
    }
}
