//! The guest's table of grants, with an entry for each of its I/O pages. Both sides change an
//! entry atomically, so a grant or its end needs no exit unless the NIC has the buffer.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use ringfence_policies::PAGE_SIZE;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::reason::Reason;
use crate::iommu::{Refusal, wire};
use crate::ram::{self, GuestRam};

const ENTRY_SIZE: u64 = size_of::<wire::Grant>() as u64;
const ENTRIES_PER_PAGE: u64 = PAGE_SIZE / ENTRY_SIZE;
/// A guest that keeps changing an entry must not hold the thread.
const ATTEMPTS: usize = 8;

/// Bytes of a grant that the NIC or the host is using.
#[derive(Clone, Copy)]
pub struct Claim {
    pub address: u64,
    pub length: u64,
    pub phys: u64,
}

impl Claim {
    pub fn overlaps(&self, (first, last): (u64, u64)) -> bool {
        self.address <= last && first < self.address + self.length
    }

    /// Each I/O page, and the bytes of it.
    fn parts(&self) -> impl Iterator<Item = (u64, Range<u64>)> + use<> {
        let (start, end) = (self.address, self.address + self.length);
        (start / PAGE_SIZE..end.div_ceil(PAGE_SIZE)).map(move |page| {
            let base = page * PAGE_SIZE;
            (page, start.max(base) - base..end.min(base + PAGE_SIZE) - base)
        })
    }
}

fn field(state: u64, shift: u32) -> u64 {
    state >> shift & 0xffff
}

fn with_unused(state: u64, offset: u64) -> u64 {
    state & !(0xffff << wire::GRANT_UNUSED_SHIFT) | offset << wire::GRANT_UNUSED_SHIFT
}

fn claimed(state: u64, bytes: &Range<u64>, needs: u64) -> Result<u64, Reason> {
    let granted = field(state, wire::GRANT_START_SHIFT)..field(state, wire::GRANT_END_SHIFT);
    let missing = needs & !state;
    if granted.is_empty() {
        Err(Reason::NotGranted)
    } else if missing & (wire::GRANT_F_READ | wire::GRANT_F_WRITE) != 0 {
        Err(Reason::WrongDirection)
    } else if bytes.start < granted.start || bytes.end > granted.end || missing != 0 {
        Err(Reason::PastGrant)
    } else if state & wire::GRANT_F_REUSABLE != 0 {
        Ok(state | wire::GRANT_F_POSTED)
    } else if bytes.start < field(state, wire::GRANT_UNUSED_SHIFT) {
        Err(Reason::Replay)
    } else {
        Ok(with_unused(state, bytes.end) | wire::GRANT_F_POSTED)
    }
}

#[derive(Default)]
pub struct Grants {
    /// The table's pages in guest RAM.
    table: Vec<u64>,
    /// The claims on each I/O page. The guest cannot change this.
    claims: Vec<u32>,
}

impl Grants {
    pub fn has_table(&self) -> bool {
        !self.table.is_empty()
    }

    pub fn extend(&mut self, ram: &GuestRam, phys: u64, pages: u32) -> Result<(), Refusal> {
        let size = u64::from(pages) * PAGE_SIZE;
        if self.claims.len() as u64 + size / ENTRY_SIZE > wire::GRANTS_MAX {
            return Err(Refusal::Invalid("the grant table has over 2^20 entries"));
        }
        if !phys.is_multiple_of(PAGE_SIZE) || !ram.check_range(GuestAddress(phys), size as usize) {
            return Err(Refusal::Invalid("the grant table is not whole pages of RAM"));
        }
        self.table.extend((phys..phys + size).step_by(PAGE_SIZE as usize));
        self.claims.resize(self.table.len() * ENTRIES_PER_PAGE as usize, 0);
        Ok(())
    }

    fn entry(&self, page: u64) -> Result<u64, Reason> {
        let table_page = self.table.get((page / ENTRIES_PER_PAGE) as usize);
        Ok(table_page.ok_or(Reason::NotGranted)? + page % ENTRIES_PER_PAGE * ENTRY_SIZE)
    }

    fn update(
        &self,
        ram: &GuestRam,
        page: u64,
        change: impl Fn(u64) -> Result<u64, Reason>,
    ) -> Result<(), Reason> {
        let updated = ram::with_atomic(ram, self.entry(page)?, |state: &AtomicU64| {
            for _ in 0..ATTEMPTS {
                let old = state.load(SeqCst);
                if state.compare_exchange(old, change(old)?, SeqCst, SeqCst).is_ok() {
                    return Ok(());
                }
            }
            Err(Reason::Malformed("its grant keeps changing"))
        });
        updated.unwrap_or(Err(Reason::NotGranted))
    }

    /// Uses up these bytes. `needs` are the flags that each page must have.
    pub fn claim(
        &mut self,
        ram: &GuestRam,
        address: u64,
        length: u64,
        needs: u64,
    ) -> Result<Claim, Reason> {
        let end = address.checked_add(length).filter(|end| *end <= wire::GRANTS_MAX * PAGE_SIZE);
        let end = end.ok_or(Reason::NotGranted)?;
        let mut claim = Claim { address, length: 0, phys: 0 };
        let result = Claim { length, ..claim }.parts().try_for_each(|(page, bytes)| {
            // Otherwise the next page is another buffer's.
            let goes_on = page * PAGE_SIZE + bytes.end < end;
            let needs = needs | if goes_on { wire::GRANT_F_CONTINUES } else { 0 };
            self.update(ram, page, |state| claimed(state, &bytes, needs))?;
            self.claims[page as usize] += 1;
            let before = claim.length;
            claim.length += bytes.end - bytes.start;

            // Read after the claim: until that ends, the guest leaves it alone.
            let phys =
                ram::read_atomic(ram, self.entry(page)? + 8, |phys: &AtomicU64| phys.load(SeqCst));
            let phys = phys.ok_or(Reason::NotGranted)? & !(PAGE_SIZE - 1) | bytes.start;
            if before == 0 {
                claim.phys = phys;
            }
            let adjacent = claim.phys.checked_add(before) == Some(phys);
            match adjacent && ram::slice(ram, phys, 1).is_some() {
                true => Ok(()),
                false => Err(Reason::Malformed("its grant is not of adjacent pages of RAM")),
            }
        });
        if result.is_err() && claim.length > 0 {
            self.release(ram, claim, false);
        }
        result.map(|()| claim)
    }

    /// Bytes that were not `used` may be claimed again.
    pub fn release(&mut self, ram: &GuestRam, claim: Claim, used: bool) {
        for (page, bytes) in claim.parts() {
            self.claims[page as usize] -= 1;
            let cleared = if self.claims[page as usize] == 0 { wire::GRANT_F_POSTED } else { 0 };
            // If it fails, the flag stays and costs the guest an exit.
            let _ = self.update(ram, page, |state| {
                let renewed = !used && field(state, wire::GRANT_UNUSED_SHIFT) == bytes.end;
                Ok(if renewed { with_unused(state, bytes.start) } else { state } & !cleared)
            });
        }
    }
}
