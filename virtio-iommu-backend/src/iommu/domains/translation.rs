//! MAP and UNMAP.

use std::ops::Range;

use ringfence_policies::{PAGE_SIZE, Reach};

use super::{Domain, Domains};
use crate::iommu::Refusal;
use crate::iommu::container::Load;
use crate::iommu::groups::Mode;
use crate::iommu::mappings::Mapping;

impl Domains {
    pub(super) fn translating(&mut self, id: u32) -> Result<&mut Domain, Refusal> {
        self.check_running()?;
        match self.domains.get_mut(&id) {
            None => Err(Refusal::NoDomain(id)),
            Some(domain) if domain.bypass => {
                Err(Refusal::Invalid("a bypass domain has no mappings"))
            }
            Some(domain) => Ok(domain),
        }
    }

    fn admit(&mut self, id: u32, mapping: &Mapping) -> Result<(), Refusal> {
        if let Some(reason) = self.barred {
            return Err(Refusal::Unsupported(reason));
        } else if self.reach == Reach::Checked {
            return Err(Refusal::Unsupported("this policy takes grants, not maps"));
        }
        let Mapping { first, last, phys, .. } = *mapping;
        let mappings = &self.translating(id)?.mappings;
        let (count, overlaps) = (mappings.len(), mappings.overlaps(first, last));
        if (first | phys | last.wrapping_add(1)) % PAGE_SIZE != 0 {
            return Err(mapping.refused("is not aligned to 4 KiB"));
        }
        let attached = self
            .groups
            .iter()
            .filter(|group| group.members.iter().any(|member| member.domain == Some(id)));
        let limits = attached.map(|group| group.container.limits());
        if !limits.clone().all(|limits| limits.can_map(first, last)) {
            return Err(mapping.refused("is outside the host IOMMU's usable addresses"));
        }
        if !mapping.is_in(&self.ram) {
            return Err(mapping.refused("would map something other than the guest's RAM"));
        }
        if overlaps {
            return Err(Refusal::Invalid("a map overlaps a mapping"));
        }
        // Also bounds mappings that cost the host nothing, such as those without access.
        match limits.map(|limits| limits.max_mappings).min() {
            Some(limit) if count >= limit as usize => Err(Refusal::MappingLimit(limit)),
            _ => Ok(()),
        }
    }

    pub fn map(&mut self, id: u32, mapping: Mapping) -> Result<(), Refusal> {
        self.admit(id, &mapping)?;
        for index in 0..self.groups.len() {
            let group = &mut self.groups[index];
            if group.mode() != Mode::Mapped(id) {
                continue;
            }
            let result = group.container.map(&mapping, &self.ram, &mut self.ledger);
            if let Err(refusal) = self.checked(result) {
                self.unmap_from_host(id, &[mapping], index)?;
                return Err(refusal);
            }
        }
        self.translating(id)?.mappings.insert(mapping);
        self.ledger.counters.maps += 1;
        Ok(())
    }

    /// Maps the RAM in the range, each page at its physical address plus `base`.
    pub fn map_ram(&mut self, id: u32, within: Range<u64>, base: u64) -> Result<(), Refusal> {
        if self.reach != Reach::AllRam {
            return Err(Refusal::Unsupported("this policy does not map all RAM"));
        }
        let all = Mapping::of_ram(&self.ram, within, base);
        let all = all.ok_or(Refusal::Invalid("RAM would wrap around"))?;
        for (done, mapping) in all.iter().enumerate() {
            if let Err(refusal) = self.map(id, *mapping) {
                if done > 0 {
                    self.unmap(id, all[..done].iter().map(|made| Ok((made.first, made.last)))).1?;
                }
                return Err(refusal);
            }
        }
        Ok(())
    }

    /// Unmaps ranges up to the first that is refused, and returns how many it did.
    /// Ranges with no other mapping between them go in one ioctl.
    pub fn unmap(
        &mut self,
        id: u32,
        ranges: impl Iterator<Item = Result<(u64, u64), Refusal>>,
    ) -> (usize, Result<(), Refusal>) {
        let Domain { mappings, queued, .. } = match self.translating(id) {
            Ok(domain) => domain,
            Err(refusal) => return (0, Err(refusal)),
        };
        let (mut removed, mut done) = (Vec::new(), 0);
        let result = ranges.into_iter().try_for_each(|range| {
            let (first, last) = range?;
            queued.forget(first, last);
            mappings.remove(first, last, &mut removed).map(|()| done += 1)
        });

        removed.sort_unstable_by_key(|mapping| mapping.first);
        let are_neighbours = |left: &Mapping, right: &Mapping| {
            left.last + 1 == right.first || !mappings.overlaps(left.last, right.first)
        };
        let runs: Vec<_> = removed.chunk_by(are_neighbours).collect();
        for run in runs {
            if let Err(halted) = self.unmap_from_host(id, run, self.groups.len()) {
                return (0, Err(halted));
            }
        }
        self.ledger.counters.unmaps += removed.len() as u64;
        (done, result)
    }

    /// Takes a run of neighbours out of those of the first `groups` groups that show the domain.
    fn unmap_from_host(&mut self, id: u32, run: &[Mapping], groups: usize) -> Result<(), Refusal> {
        let (first, last, load) = (run[0].first, run[run.len() - 1].last, Load::of(run, &self.ram));
        let mut showing =
            self.groups[..groups].iter_mut().filter(|group| group.mode() == Mode::Mapped(id));
        let result = showing
            .try_for_each(|group| group.container.unmap(first, last, load, &mut self.ledger));
        self.checked(result)
    }
}
