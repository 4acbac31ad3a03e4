//! The page tables that a container may have made the host allocate. The host's drivers keep a
//! table when its last mapping goes, until the device is closed. So they are never counted off.

use std::collections::BTreeSet;

use ringfence_policies::PAGE_SIZE;

use super::Refusal;

/// The address bits that one table of each level spans, from the lowest on.
const SPANS: [u32; 5] = [21, 30, 39, 48, 57];
/// Beyond the near addresses, there are tables to map all RAM so many times, and some more.
const WINDOWS: u64 = 16;
const SPARE_TABLES: u64 = 1024;

/// For each container.
#[derive(Clone, Copy, Debug)]
pub struct TableLimit {
    /// Addresses below this always get their tables, so that pools and allocators go on working.
    near_end: u64,
    far_tables: u64,
}

impl Default for TableLimit {
    fn default() -> Self {
        Self::for_ram(0, 0)
    }
}

impl TableLimit {
    pub fn for_ram(size: u64, end: u64) -> Self {
        let near_end = end.max(4 << 30).checked_next_power_of_two().unwrap_or(u64::MAX);
        Self { near_end, far_tables: WINDOWS * (size >> SPANS[0]) + SPARE_TABLES }
    }

    pub fn bytes(&self) -> u64 {
        let near: u64 = SPANS.iter().map(|span| self.near_end.div_ceil(1 << span)).sum();
        (near + self.far_tables) * PAGE_SIZE
    }
}

#[derive(Default)]
pub struct PageTables {
    /// Each one's first address, with its span in the low bits.
    made: BTreeSet<u64>,
    far: u64,
    /// The lowest table of the last map, which most maps share.
    latest: u64,
}

fn table(address: u64, span: u32) -> u64 {
    address >> span << span | u64::from(span)
}

impl PageTables {
    pub fn bytes(&self) -> u64 {
        self.made.len() as u64 * PAGE_SIZE
    }

    /// Addresses that can be anywhere get only half, and so leave the frontend its windows.
    pub fn left(&self, limit: TableLimit, may_stray: bool) -> u64 {
        (limit.far_tables >> u32::from(may_stray)).saturating_sub(self.far)
    }

    /// Counts the tables of a range of at most 1 GiB, or none of them.
    #[inline]
    pub fn admit(
        &mut self,
        first: u64,
        last: u64,
        limit: TableLimit,
        may_stray: bool,
    ) -> Result<(), Refusal> {
        let lowest = table(first, SPANS[0]);
        if lowest != table(last, SPANS[0]) || lowest != self.latest && !self.made.contains(&lowest)
        {
            self.add(first, last, limit, may_stray)?;
        }
        self.latest = lowest;
        Ok(())
    }

    #[cold]
    fn add(
        &mut self,
        first: u64,
        last: u64,
        limit: TableLimit,
        may_stray: bool,
    ) -> Result<(), Refusal> {
        let of_span =
            |span| (first >> span..=last >> span).map(move |index| table(index << span, span));
        let new = Vec::from_iter(
            SPANS.into_iter().flat_map(of_span).filter(|it| !self.made.contains(it)),
        );
        let far = new.iter().filter(|table| **table >= limit.near_end).count() as u64;
        if far > self.left(limit, may_stray) {
            return Err(Refusal::TableLimit);
        }
        self.far += far;
        self.made.extend(new);
        Ok(())
    }
}
