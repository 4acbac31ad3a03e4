//! A quarantined device may ignore its bus mastering, so its whole group loses its mappings too.

use super::Domains;
use crate::guest_warn;
use crate::iommu::Refusal;
use crate::iommu::groups::Mode;

impl Domains {
    /// Empties each group that has a quarantined device, and fills those that have none any more.
    pub fn follow_quarantine(&mut self) {
        for index in 0..self.groups.len() {
            let group = &mut self.groups[index];
            let is_wanted = group.members.iter().any(|member| member.gate.is_quarantined());
            if std::mem::replace(&mut group.container.is_sealed, is_wanted) == is_wanted {
                continue;
            }
            group.members.iter_mut().for_each(|member| member.is_withdrawn = is_wanted);
            let result = match (group.mode(), is_wanted) {
                (Mode::Checked(_), true) => self.recall_loans(index),
                (Mode::Checked(_), false) => {
                    let names = group.members.iter().map(|member| member.endpoint.name.clone());
                    self.ledger.stopped.extend(names);
                    Ok(())
                }
                _ => self.settle(index, None),
            };
            if let Err(refusal) = result {
                guest_warn!("at a change of quarantine, DMA is blocked: {refusal}");
            }
        }
    }

    pub fn lift_quarantine(&mut self) {
        self.groups.members().for_each(|member| member.gate.lift_quarantine());
        self.follow_quarantine();
    }

    /// The group keeps its mode, and with it the guest's table of grants.
    fn recall_loans(&mut self, index: usize) -> Result<(), Refusal> {
        let ((), result) =
            self.groups[index].with_lender(&self.ram, &mut self.ledger, |members, lender| {
                members
                    .iter_mut()
                    .filter_map(|member| member.nic.as_mut())
                    .for_each(|nic| nic.stop(lender));
                lender.evict_all();
            });
        self.checked(result)
    }
}
