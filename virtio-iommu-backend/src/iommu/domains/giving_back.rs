//! Freeing the host's pages that the guest has given up. A page that a device can reach stays,
//! whatever the guest says. This runs under the same lock as every map, so none comes in between.

use std::ops::Range;

use super::Domains;
use crate::backing;
use crate::iommu::Refusal;

impl Domains {
    pub fn give_back(&mut self, ranges: &[Range<u64>]) -> Result<(), Refusal> {
        for group in 0..self.groups.len() {
            let group = &mut self.groups[group];
            let (pages, container) = (&mut group.memory.pages, &mut group.container);
            let forget = |range| pages.forget(range, container, &mut self.ledger);
            let forgotten = ranges.iter().try_for_each(forget);
            self.checked(forgotten)?;
        }
        // After a failed unmap, nobody knows what is still pinned.
        self.check_running()?;

        let mut kept = self.reachable();
        kept.retain(|it| ranges.iter().any(|range| it.start < range.end && range.start < it.end));
        kept.sort_unstable_by_key(|it| it.start);
        for range in ranges {
            let mut start = range.start;
            for next in kept.iter().cloned().chain(std::iter::once(range.end..range.end)) {
                let free = start..next.start.min(range.end);
                if !free.is_empty() {
                    backing::discard(&self.ram, free).map_err(Refusal::Discard)?;
                }
                start = start.max(next.end);
            }
        }
        Ok(())
    }
}
