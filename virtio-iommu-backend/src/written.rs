//! The pages of a guest that KVM's log of writes would miss: those that a device may write, and those
//! that ringfence writes itself. A process serves one guest, so it has one log.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use ringfence_policies::PAGE_SIZE;

const WORD: u64 = u64::BITS as u64;

static IS_ON: AtomicBool = AtomicBool::new(false);
static NOTED: Mutex<PageSet> = Mutex::new(PageSet(Vec::new()));

/// A set of guest-physical pages. It ignores those past its end.
#[derive(Default)]
pub struct PageSet(Vec<u64>);

impl PageSet {
    pub fn ending_at(end: u64) -> Self {
        Self(vec![0; end.div_ceil(WORD * PAGE_SIZE) as usize])
    }

    /// Adds each page that the range touches.
    pub fn insert(&mut self, range: Range<u64>) {
        let end = range.end.div_ceil(PAGE_SIZE).min(self.0.len() as u64 * WORD);
        let mut page = if range.is_empty() { end } else { range.start / PAGE_SIZE };
        while page < end {
            let count = (end - page).min(WORD - page % WORD);
            self.0[(page / WORD) as usize] |= u64::MAX >> (WORD - count) << (page % WORD);
            page += count;
        }
    }

    /// Adds the pages of a bitmap whose first bit stands for the page at `start`.
    pub fn insert_bitmap(&mut self, start: u64, words: &[u64]) {
        runs_of(words).for_each(|run| self.insert(start + run.start..start + run.end));
    }

    /// The ranges of addresses, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        runs_of(&self.0)
    }

    pub fn clear(&mut self) {
        self.0.fill(0);
    }
}

fn runs_of(words: &[u64]) -> impl Iterator<Item = Range<u64>> + '_ {
    // The first page from this one on whose bit differs from those of `skipped`.
    let find = move |page: u64, skipped: u64| {
        let (index, rest) = ((page / WORD) as usize, u64::MAX << (page % WORD));
        let first = (words.get(index)? ^ skipped) & rest;
        let later = words[index + 1..].iter().map(|word| word ^ skipped);
        let (found, bits) = [first].into_iter().chain(later).enumerate().find(|it| it.1 != 0)?;
        Some((index + found) as u64 * WORD + u64::from(bits.trailing_zeros()))
    };
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = find(end, 0)?;
        end = find(start, u64::MAX).unwrap_or(words.len() as u64 * WORD);
        Some(start * PAGE_SIZE..end * PAGE_SIZE)
    })
}

#[inline(always)]
pub fn is_logged() -> bool {
    IS_ON.load(Ordering::SeqCst)
}

/// Call it after a write to the guest's RAM, and when a device is given a page to write.
#[inline(always)]
pub fn note(phys: u64, length: u64) {
    #[cold]
    #[inline(never)]
    fn insert(phys: u64, length: u64) {
        NOTED.lock().insert(phys..phys.saturating_add(length));
    }
    if is_logged() {
        insert(phys, length);
    }
}

/// Pages are noted for as long as this lasts.
pub struct Log(u64);

impl Log {
    pub(crate) fn start(ram_end: u64) -> Self {
        *NOTED.lock() = PageSet::ending_at(ram_end);
        IS_ON.store(true, Ordering::SeqCst);
        Self(ram_end)
    }

    pub(crate) fn take(&self) -> PageSet {
        let empty = PageSet::ending_at(self.0);
        std::mem::replace(&mut NOTED.lock(), empty)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        IS_ON.store(false, Ordering::SeqCst);
        *NOTED.lock() = PageSet::default();
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_set_has_each_page_that_was_touched_and_no_other(
        ranges in proptest::collection::vec((0..200 * PAGE_SIZE, 0..70 * PAGE_SIZE), 0..6),
    ) {
        let (mut set, mut shifted) = (PageSet::ending_at(192 * PAGE_SIZE), PageSet::ending_at(1 << 20));
        ranges.iter().for_each(|(start, length)| set.insert(*start..start + length));
        shifted.insert_bitmap(3 * PAGE_SIZE, &set.0);
        let is_touched = |page: &u64| {
            ranges.iter().any(|&(start, length)| start.max(*page) < (start + length).min(page + PAGE_SIZE))
        };
        let wanted = Vec::from_iter((0..192).map(|page| page * PAGE_SIZE).filter(is_touched));
        let pages = |set: &PageSet| Vec::from_iter(set.runs().flat_map(|run| run.step_by(PAGE_SIZE as usize)));
        assert_eq!(pages(&set), wanted);
        assert_eq!(pages(&shifted), Vec::from_iter(wanted.iter().map(|page| page + 3 * PAGE_SIZE)));
    }
}
