//! Devices that have lost their DMA for a fault.

use super::Domains;

impl Domains {
    /// Returns the id of the endpoint with this name.
    pub fn count_fault(&mut self, name: &str, quarantine: bool) -> Option<u32> {
        let (group, member) = self.position(|endpoint| endpoint.name == name)?;
        let member = &mut self.groups[group].members[member];
        member.faults += 1;
        if quarantine {
            member.quarantined = true;
            member.endpoint.gate.set_open(false);
        }
        self.ledger.faults += 1;
        Some(member.endpoint.id)
    }

    pub fn lift_quarantine(&mut self) {
        for index in 0..self.groups.len() {
            let members = self.groups[index].members.iter_mut();
            if members.fold(false, |any, member| std::mem::take(&mut member.quarantined) | any) {
                // If it fails the gates stay closed, and status says why.
                let _ = self.settle(index, None);
            }
        }
    }
}
