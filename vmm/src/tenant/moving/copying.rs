//! Copying the RAM of a guest that runs, in rounds, until little is left to copy.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfence_backend::backing;
use ringfence_backend::iommu::Iommu;
use ringfence_backend::ram::{self, GuestRam};
use ringfence_backend::written::{Log, PageSet};
use ringfence_policies::PAGE_SIZE;
use xxhash_rust::const_xxh3::const_custom_default_secret;
use xxhash_rust::xxh3::xxh3_64_with_secret;

use crate::host::disk::GoOn;
use crate::tenant::snapshot::stream::{Kind, is_zeros};
use crate::tenant::snapshot::{FramesOut, Step};

/// Further rounds are not worth their time once one is this short.
const SHORT_ROUND: Duration = Duration::from_millis(5);
const MOST_ROUNDS: usize = 30;
/// So many rounds in a row may fail to be clearly shorter than the best before them.
const MOST_IDLE_ROUNDS: usize = 2;
/// A check costs system calls, and a round can have many small pieces.
const BYTES_BETWEEN_CHECKS: u64 = 4 << 20;
const PROGRESS_PAUSE: Duration = Duration::from_millis(100);

pub struct Copier {
    iommu: Arc<Iommu>,
    ram: Arc<GuestRam>,
    log: Log,
    /// The pages that the vCPUs have written since they were last sent.
    pub written: PageSet,
    /// A hash of each page as the destination has it, or 0 for zeros. Most of what a device could have
    /// written is unchanged, and is not sent again.
    sent: Vec<u64>,
    /// Neither the guest nor its network knows it, so they cannot aim for a page with the same hash.
    secret: [u8; 192],
    pub bytes: u64,
}

/// Whether rounds of these lengths have got as far as they will. The first is of all RAM.
pub fn are_enough(rounds: &[Duration]) -> bool {
    let (earlier, latest) = rounds.split_at(rounds.len().saturating_sub(MOST_IDLE_ROUNDS));
    let has_stalled =
        earlier.iter().min().is_some_and(|best| latest.iter().all(|it| *it > *best * 3 / 4));
    rounds.len() > 1 && rounds.last().is_some_and(|it| *it <= SHORT_ROUND)
        || has_stalled
        || rounds.len() >= MOST_ROUNDS
}

impl Copier {
    /// Call it once the engine logs the vCPUs' writes.
    pub fn start(iommu: Arc<Iommu>) -> anyhow::Result<Self> {
        let (ram, log) = (iommu.ram(), iommu.log_writes());
        let mut written = PageSet::ending_at(ram::end(&ram));
        backing::written_ranges(&ram)?.into_iter().for_each(|range| written.insert(range));
        let sent = vec![0; ram::end(&ram).div_ceil(PAGE_SIZE) as usize];
        let secret = const_custom_default_secret(RandomState::new().hash_one(0));
        Ok(Self { iommu, ram, log, written, sent, secret, bytes: 0 })
    }

    /// Sends what has changed of the pages in `written`, and of those that KVM's log misses.
    pub fn send(
        &mut self,
        out: &mut FramesOut,
        round: u32,
        go_on: GoOn,
        show: &dyn Fn(Step),
    ) -> anyhow::Result<()> {
        let Self { iommu, ram, log, written, sent, secret, bytes } = self;
        let sets = [(Kind::Pages, &*written), (Kind::UnloggedPages, &iommu.take_written(log))];
        let total =
            sets.iter().flat_map(|(_, pages)| pages.runs()).map(|run| run.end - run.start).sum();
        let (mut done, mut checked, mut shown_at) = (0, 0, Instant::now());
        let mut has_changed = |address: u64, page: &[u8]| {
            let hash = if is_zeros(page) { 0 } else { xxh3_64_with_secret(page, secret) | 1 };
            std::mem::replace(&mut sent[(address / PAGE_SIZE) as usize], hash) != hash
        };
        let mut note_progress = |more| {
            done += more;
            if done - checked < BYTES_BETWEEN_CHECKS {
                return Ok(());
            } else if shown_at.elapsed() > PROGRESS_PAUSE {
                shown_at = Instant::now();
                show(Step::Progress { round, done, total });
            }
            checked = done;
            go_on()
        };
        for (kind, pages) in sets {
            *bytes += out.pages(kind, ram, pages.runs(), &mut has_changed, &mut note_progress)?;
        }
        written.clear();
        Ok(())
    }
}

#[test]
fn rounds_end_when_they_are_short_or_no_longer_shrink() {
    let enough = |rounds: &[u64]| {
        are_enough(&Vec::from_iter(rounds.iter().copied().map(Duration::from_millis)))
    };
    assert!(!enough(&[]) && !enough(&[1]) && !enough(&[900, 300, 100]) && !enough(&[900, 100, 99]));
    assert!(enough(&[900, 4]) && enough(&[900, 100, 99, 120]) && enough(&[900, 900, 900]));
}
