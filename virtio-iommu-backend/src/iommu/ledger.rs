//! The account that all of a tenant's containers share.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ringfence_policies::{PAGE_SIZE, PinLimit, PinLimiter};

use super::events::{Event, Events};
use super::page_tables::TableLimit;
use super::status::{HostCounters, Rejection};
use super::{Refusal, SpareMemory, wire};
use crate::guest_warn;

const REJECTIONS_KEPT: usize = 16;

#[derive(Default)]
pub struct Ledger {
    pub pinned: u64,
    pub pin_limit: Option<PinLimit>,
    /// The policy's. It is lower than `pin_limit` while a switch has yet to get below it.
    pub wanted_limit: Option<PinLimit>,
    pub limits_hit: BTreeMap<&'static str, u64>,
    pub spare_memory: Option<SpareMemory>,
    /// Bytes for each container, even where nothing limits what is pinned.
    pub space_limit: u64,
    pub table_limit: TableLimit,
    /// Whether the frontend's own addresses can be anywhere.
    pub allocator_strays: bool,
    /// Pages that are promised to maps which the guest may queue. Each may need a mapping.
    pub credit: u64,
    /// Each may come to have a queue of maps in each group.
    pub vcpus: usize,
    pub counters: HostCounters,
    /// The latest, oldest first.
    pub rejections: VecDeque<Rejection>,
    pub last_refusal: Option<String>,
    /// The devices with a stopped queue, of which the guest has yet to hear.
    pub stopped: BTreeSet<String>,
    pub events: Events,
}

pub fn check_within(bytes: u64, limit: Option<PinLimit>) -> Result<(), Refusal> {
    let passed = limit.filter(|limit| bytes > limit.bytes);
    passed.map_or(Ok(()), |limit| Err(Refusal::PinLimit(limit)))
}

impl Ledger {
    /// Fails if so many more bytes, with all credit spent, would be over this limit.
    pub fn check_pinned(&self, more: u64, limit: Option<PinLimit>) -> Result<(), Refusal> {
        check_within(self.pinned + self.credit * PAGE_SIZE + more, limit)
    }

    /// Returns the status that the guest gets.
    pub fn count_refusal(&mut self, refusal: &Refusal) -> u8 {
        self.counters.refused += 1;
        if refusal.status() == wire::S_NOMEM {
            self.counters.refused_at_limit += 1;
            *self.limits_hit.entry(Self::limit_behind(refusal)).or_default() += 1;
        }
        guest_warn!("refused a request of the guest: {refusal}");
        self.last_refusal = Some(refusal.to_string());
        refusal.status()
    }

    fn limit_behind(refusal: &Refusal) -> &'static str {
        match refusal {
            Refusal::PinLimit(limit) if limit.by == PinLimiter::Memlock => "memlock",
            Refusal::PinLimit(_) => "max_pinned",
            Refusal::MappingLimit(_) => "host_mappings",
            Refusal::SpaceLimit(_) => "mapped_bytes",
            Refusal::TableLimit => "page_tables",
            Refusal::NoMemory(_) => "host_memory",
            _ => "host_kernel",
        }
    }

    pub fn reject(&mut self, rejection: Rejection) {
        guest_warn!("rejected {rejection}");
        self.counters.rejected += 1;
        self.events.push(Event::Rejection(rejection.clone()));
        if self.rejections.len() == REJECTIONS_KEPT {
            self.rejections.pop_front();
        }
        self.rejections.push_back(rejection);
    }
}
