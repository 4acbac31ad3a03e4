//! What the guest asks for while descriptors are checked: room for its grants, and their end.

use super::Domains;
use crate::iommu::Refusal;

/// A table serves one group, because the host marks in it what that group's NICs have.
fn granting_group(domains: &mut Domains, id: u32) -> Result<usize, Refusal> {
    domains.open(id)?;
    let groups = &domains.host.groups;
    let mut checked = (0..groups.len()).filter(|index| groups[*index].mode().checks(id));
    match (checked.next(), checked.next()) {
        (Some(group), None) => Ok(group),
        _ => Err(Refusal::Unsupported(
            "grants need a policy that checks descriptors, and a domain of exactly one group",
        )),
    }
}

/// Adds pages to the domain's table. A request without pages ends every queue, and drops the table.
pub fn extend_table(domains: &mut Domains, id: u32, phys: u64, pages: u32) -> Result<(), Refusal> {
    let (index, host) = (granting_group(domains, id)?, &mut domains.host);
    if pages > 0 {
        return host.with_lender(index, |_, _, it| it.memory.grants.extend(it.ram, phys, pages))?;
    }
    let mode = host.groups[index].mode().name();
    host.block(index).and(domains.settle(index, Some(mode)))
}

pub fn revoke(domains: &mut Domains, id: u32, range: (u64, u64)) -> Result<(), Refusal> {
    let index = granting_group(domains, id)?;
    domains.host.with_lender(index, |nics, members, lender| {
        nics.for_each_of(members, |nic| nic.revoke(range, lender));
    })
}
