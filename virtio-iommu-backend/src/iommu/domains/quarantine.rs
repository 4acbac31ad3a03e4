//! A quarantined device may ignore its bus mastering, so its whole group loses its mappings too.

use super::Domains;
use crate::guest_warn;

/// Empties each group that has a quarantined device, and fills those that have none any more.
pub fn follow(domains: &mut Domains) {
    for index in 0..domains.host.groups.len() {
        let group = &mut domains.host.groups[index];
        let is_wanted = group.members.iter().any(|member| member.gate.is_quarantined());
        if std::mem::replace(&mut group.container.is_sealed, is_wanted) == is_wanted {
            continue;
        }
        group.members.iter_mut().for_each(|member| member.is_withdrawn = is_wanted);
        // A group that lends pages keeps its mode, and with it the guest's table of grants.
        let result = match (group.mode().lent().is_some(), is_wanted) {
            (true, true) => domains.host.with_lender(index, |nics, members, lender| {
                nics.stop(members, lender);
                lender.evict_all();
            }),
            (true, false) => {
                let names = group.members.iter().map(|member| member.endpoint.name.clone());
                domains.host.ledger.stopped.extend(names);
                Ok(())
            }
            (false, _) => domains.settle(index, None),
        };
        if let Err(refusal) = result {
            guest_warn!("at a change of quarantine, DMA is blocked: {refusal}");
        }
    }
}

pub fn lift(domains: &mut Domains) {
    domains.host.groups.members().for_each(|member| member.gate.lift_quarantine());
    follow(domains);
}
