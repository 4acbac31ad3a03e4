//! Freeing the host's pages that the guest has given up. A page that a device can reach stays,
//! whatever the guest says. This runs under the same lock as every map, so none comes in between.

use std::ops::Range;

use super::Domains;
use crate::backing;
use crate::iommu::Refusal;

pub fn give_back(domains: &mut Domains, ranges: &[Range<u64>]) -> Result<(), Refusal> {
    let host = &mut domains.host;
    for index in 0..host.groups.len() {
        let forgotten = host.with_lender(index, |_, _, it| {
            ranges
                .iter()
                .try_for_each(|range| it.memory.pages.forget(range, it.container, it.ledger))
        })?;
        host.checked(forgotten)?;
    }
    // After a failed unmap, nobody knows what is still pinned.
    host.check_running()?;

    let mut kept = domains.reachable();
    kept.retain(|it| ranges.iter().any(|range| it.start < range.end && range.start < it.end));
    kept.sort_unstable_by_key(|it| it.start);
    for range in ranges {
        let mut start = range.start;
        for next in kept.iter().cloned().chain(std::iter::once(range.end..range.end)) {
            let free = start..next.start.min(range.end);
            if !free.is_empty() {
                backing::discard(&domains.host.ram, free).map_err(Refusal::Discard)?;
            }
            start = start.max(next.end);
        }
    }
    Ok(())
}
