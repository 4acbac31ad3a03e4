//! What the guest and the NIC do under `software`, taken to the right group.

use std::time::Duration;

use super::Domains;
use crate::iommu::Refusal;
use crate::iommu::groups::View;
use crate::iommu::software::{Lender, Nic};

impl Domains {
    /// `None` unless the endpoint's descriptors are checked.
    pub fn with_nic<T>(
        &mut self,
        id: u32,
        work: impl FnOnce(&mut Nic, &mut Lender) -> T,
    ) -> Option<T> {
        let (group, member) = self.position(|endpoint| endpoint.id == id)?;
        let (value, result) =
            self.groups[group].lending(&self.ram, &mut self.ledger, |members, lender| {
                members[member].nic.as_mut().map(|nic| work(nic, lender))
            });
        // Status has the reason.
        let _ = self.checked(result);
        value
    }

    /// A table serves one group, because the host marks in it what that group's NICs have.
    fn granting_group(&mut self, id: u32) -> Result<usize, Refusal> {
        self.translating(id)?;
        let mut showing =
            (0..self.groups.len()).filter(|at| self.groups[*at].view == View::Domain(id));
        match (showing.next(), showing.next()) {
            (Some(group), None) => Ok(group),
            _ => Err(Refusal::Unsupported("a domain with grants must have exactly one group")),
        }
    }

    /// Adds pages to the domain's table. No pages end every queue, and drop the table.
    pub fn extend_grants(
        &mut self,
        id: u32,
        phys: u64,
        pages: u32,
        (cap, idle): (u32, Duration),
    ) -> Result<(), Refusal> {
        let index = self.granting_group(id)?;
        let group = &mut self.groups[index];
        if pages == 0 {
            group.view = View::Blocked;
            return self.settle(index, Some(View::Domain(id)));
        }
        (group.memory.pages.cap, group.memory.pages.idle) = (cap as usize, idle);
        group.memory.grants.extend(&self.ram, phys, pages)
    }

    pub fn revoke(&mut self, id: u32, range: (u64, u64)) -> Result<(), Refusal> {
        let index = self.granting_group(id)?;
        let ((), result) =
            self.groups[index].lending(&self.ram, &mut self.ledger, |members, lender| {
                let nics = members.iter_mut().filter_map(|member| member.nic.as_mut());
                nics.for_each(|nic| nic.revoke(range, lender));
            });
        self.checked(result)
    }
}
