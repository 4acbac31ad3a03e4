//! A domain's mappings, as the guest made them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Refusal;
use crate::host_iommu::Access;
use crate::ram::{self, GuestRam};

/// The host cannot split a mapping, so large ones are made in pieces of the largest page size.
const MAX_PIECE: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    pub first: u64,
    pub last: u64,
    pub phys: u64,
    pub access: Access,
}

impl Mapping {
    /// A mapping for each region of RAM, at its physical address plus `base`.
    pub fn of_all(ram: &GuestRam, base: u64) -> Option<Vec<Self>> {
        let mapping = |region: Range<u64>| {
            let last = base.checked_add(region.end - 1)?;
            let (phys, access) = (region.start, Access::READ_WRITE);
            Some(Self { first: base + region.start, last, phys, access })
        };
        ram::regions(ram).map(mapping).collect()
    }

    pub fn refused(&self, problem: &'static str) -> Refusal {
        Refusal::Range { first: self.first, last: self.last, problem }
    }

    /// The guest-physical range, cut short where it would wrap.
    pub fn target(&self) -> Range<u64> {
        self.phys..self.phys.saturating_add(self.last - self.first).saturating_add(1)
    }

    fn parts_in<'a>(&self, ram: &'a GuestRam) -> impl Iterator<Item = Range<u64>> + 'a {
        let target = self.target();
        ram::regions(ram)
            .map(move |region| region.start.max(target.start)..region.end.min(target.end))
            .filter(|part| !part.is_empty())
    }

    pub fn is_in(&self, ram: &GuestRam) -> bool {
        let covered: u64 = self.parts_in(ram).map(|part| part.end - part.start).sum();
        covered > self.last - self.first
    }

    /// The guest-physical ranges that become host mappings: none if it gives no access.
    pub fn pieces<'a>(&self, ram: &'a GuestRam) -> impl Iterator<Item = Range<u64>> + 'a {
        let accessible = self.access.read || self.access.write;
        self.parts_in(ram).filter(move |_| accessible).flat_map(|part| {
            (part.start / MAX_PIECE..part.end.div_ceil(MAX_PIECE)).map(move |index| {
                part.start.max(index * MAX_PIECE)..part.end.min((index + 1) * MAX_PIECE)
            })
        })
    }
}

/// Mappings that do not overlap, by their first address.
#[derive(Default)]
pub struct Mappings(BTreeMap<u64, Mapping>);

impl Mappings {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapping> {
        self.0.values()
    }

    /// Those that have an address in the range, from the last to the first.
    fn touching(&self, first: u64, last: u64) -> impl Iterator<Item = &Mapping> {
        let downwards = self.0.range(..=last).rev().map(|(_, mapping)| mapping);
        downwards.take_while(move |mapping| mapping.last >= first)
    }

    pub fn overlaps(&self, first: u64, last: u64) -> bool {
        self.touching(first, last).next().is_some()
    }

    pub fn insert(&mut self, mapping: Mapping) {
        self.0.insert(mapping.first, mapping);
    }

    /// Moves every mapping in the range to `removed`, or none if one lies partly outside it.
    pub fn remove(
        &mut self,
        first: u64,
        last: u64,
        removed: &mut Vec<Mapping>,
    ) -> Result<(), Refusal> {
        let already = removed.len();
        for mapping in self.touching(first, last) {
            if mapping.first < first || mapping.last > last {
                removed.truncate(already);
                return Err(Refusal::Range { first, last, problem: "would split a mapping" });
            }
            removed.push(*mapping);
        }
        for mapping in &removed[already..] {
            self.0.remove(&mapping.first);
        }
        Ok(())
    }
}
