//! Devices whose registers trap, and what the guest does while descriptors are checked.

use std::time::Duration;

use ringfence_policies::{Policy, Trapping};

use super::Domains;
use crate::iommu::Refusal;
use crate::iommu::groups::{Member, Mode};
use crate::iommu::software::{Lender, Nic};

impl Domains {
    /// `None` unless the endpoint's descriptors are checked.
    pub fn with_nic<T>(
        &mut self,
        id: u32,
        work: impl FnOnce(&mut Nic, &mut Lender) -> T,
    ) -> Option<T> {
        let (group, member) = self.groups.position(id)?;
        let (value, result) =
            self.groups[group].with_lender(&self.ram, &mut self.ledger, |members, lender| {
                members[member].nic.as_mut().map(|nic| work(nic, lender))
            });
        // Status has the reason.
        let _ = self.checked(result);
        value
    }

    /// Only a frontend queues maps, so no other guest pays for trapped doorbells.
    pub fn retrap(&mut self, policy: &Policy, has_frontend: bool) -> Result<(), Refusal> {
        for group in 0..self.groups.len() {
            for member in 0..self.groups[group].members.len() {
                let Member { endpoint, domain, .. } = &self.groups[group].members[member];
                let wanted = endpoint.trapping_for(policy)?;
                let wanted = wanted.filter(|it| has_frontend || *it == Trapping::Registers);
                let basis = domain.and_then(|id| self.basis_of_choice(id));
                if endpoint
                    .trapped
                    .as_ref()
                    .is_some_and(|it| basis.unwrap_or(it.trapping()) != wanted)
                {
                    let (id, domain) = (endpoint.id, *domain);
                    domain.into_iter().for_each(|domain| self.stop_choosing(domain));
                    self.with_nic(id, |nic, lender| nic.stop(lender));
                    self.groups[group].set_trapping(member, wanted)?;
                }
            }
        }
        Ok(())
    }

    pub fn has_grants(&self) -> bool {
        self.groups.iter().any(|group| group.memory.grants.has_table())
    }

    /// A table serves one group, because the host marks in it what that group's NICs have.
    fn granting_group(&mut self, id: u32) -> Result<usize, Refusal> {
        self.translating(id)?;
        let mut checked =
            (0..self.groups.len()).filter(|at| self.groups[*at].mode() == Mode::Checked(id));
        match (checked.next(), checked.next()) {
            (Some(group), None) => Ok(group),
            _ => Err(Refusal::Unsupported(
                "grants need a policy that checks descriptors, and a domain of exactly one group",
            )),
        }
    }

    /// Adds pages to the domain's table. No pages end every queue, and drop the table.
    pub fn extend_grants(&mut self, id: u32, phys: u64, pages: u32) -> Result<(), Refusal> {
        let index = self.granting_group(id)?;
        let group = &mut self.groups[index];
        if pages > 0 {
            return group.memory.grants.extend(&self.ram, phys, pages);
        }
        let blocked = group.enter(Mode::Blocked, &[], &self.ram, &mut self.ledger);
        self.checked(blocked).and(self.settle(index, Some(Mode::Checked(id))))
    }

    /// Says how many pages of earlier descriptors each group keeps, and for how long.
    /// While more than `pin_limit` is pinned, the idle ones go.
    pub fn keep_lent_pages(&mut self, cap: u32, idle: Duration, pin_limit: u64) {
        for index in 0..self.groups.len() {
            let (group, ledger) = (&mut self.groups[index], &mut self.ledger);
            let pages = &mut group.memory.pages;
            (pages.cap, pages.idle) = (cap as usize, idle);
            let mut evicted = Ok(1);
            while ledger.pinned > pin_limit && matches!(evicted, Ok(1..)) {
                evicted = pages.evict(0, &mut group.container, ledger);
            }
            // Status has the reason.
            let _ = self.checked(evicted.map(drop));
        }
    }

    pub fn revoke(&mut self, id: u32, range: (u64, u64)) -> Result<(), Refusal> {
        let index = self.granting_group(id)?;
        let ((), result) =
            self.groups[index].with_lender(&self.ram, &mut self.ledger, |members, lender| {
                let nics = members.iter_mut().filter_map(|member| member.nic.as_mut());
                nics.for_each(|nic| nic.revoke(range, lender));
            });
        self.checked(result)
    }
}
