//! Maps that the guest queues on credit. They are applied before a doorbell is rung, and before
//! any request about their domain, so that no unmap overtakes one.

use ringfence_policies::PAGE_SIZE;
use ringfence_policies::nic::Queue;

use super::Domains;
use super::choosing::Choosing;
use crate::guest_warn;
use crate::iommu::map_queue::MapQueue;
use crate::iommu::mappings::Mapping;
use crate::iommu::{Refusal, request, wire};
use crate::trapped::Trap;

const MAX_QUEUES: usize = 256;
/// Pages for one queue.
const MAX_CREDIT: u64 = 256;
/// Credit holds at most this share of what is left, so that other maps are not starved.
const CREDIT_SHARE: u64 = 4;

#[derive(Default)]
pub struct QueuedMaps {
    pub(super) queues: Vec<MapQueue>,
    /// Unless the traps are just the policy's.
    pub(super) choosing: Option<Choosing>,
    /// Maps that the host could not pin. While there is one, no credit is given.
    pub(super) unpinned: Vec<Mapping>,
    /// The doorbells that wait for those: each one's device, offset and last value.
    withheld: Vec<(Trap, u64, Vec<u8>)>,
}

impl QueuedMaps {
    /// The driver has given these addresses up, so it is taking its queues down.
    pub fn forget(&mut self, first: u64, last: u64) {
        let before = self.unpinned.len();
        self.unpinned.retain(|mapping| mapping.last < first || last < mapping.first);
        if self.unpinned.len() < before {
            self.withheld.clear();
        }
    }
}

impl Domains {
    pub fn has_map_queues(&self) -> bool {
        self.domains.values().any(|domain| !domain.queued.queues.is_empty())
    }

    /// `None` drops all of the domain's queues.
    pub fn add_map_queue(
        &mut self,
        id: u32,
        phys: Option<u64>,
        follows_access: bool,
    ) -> Result<(), Refusal> {
        let queue = phys.map(|phys| MapQueue::new(&self.ram, phys)).transpose()?;
        if queue.is_some() && follows_access {
            self.start_choosing(id);
        }
        let members = self.groups.members().filter(|member| member.domain == Some(id));
        let access = members.fold(!0, |all, member| all & member.endpoint.queued_access());
        // PROBE has offered both kinds, which only a driver that follows can be given.
        let is_misled =
            access != wire::MAP_F_READ | wire::MAP_F_WRITE && self.chooser_of(id).is_some();
        let ram = self.ram.clone();
        let QueuedMaps { queues, choosing, .. } = &mut self.translating(id)?.queued;
        match queue {
            _ if access == 0 && choosing.is_none() => {
                return Err(Refusal::Unsupported("a device of the domain has no trapped doorbell"));
            }
            Some(_) if is_misled && !follows_access => {
                return Err(Refusal::Unsupported("a map queue has to follow the host's traps"));
            }
            Some(_) if queues.len() == MAX_QUEUES => {
                return Err(Refusal::Invalid("a domain has over 256 map queues"));
            }
            Some(queue) => {
                queue.allow(&ram, access);
                queues.push(queue);
            }
            None => {
                queues.clear();
                self.stop_choosing(id);
            }
        }
        self.count_credit();
        self.apply_queued(id);
        Ok(())
    }

    pub(super) fn count_credit(&mut self) {
        let queues = self.domains.values().flat_map(|domain| &domain.queued.queues);
        self.ledger.credit = queues.map(|queue| u64::from(queue.unspent)).sum();
    }

    /// Pages that could still be mapped, one by one, if no credit were out.
    /// Credit is the tenant's, so every container has to have room for all of it.
    fn pages_left(&self) -> u64 {
        let entries = self.groups.iter().map(|group| group.container.pages_left(&self.ledger));
        let pinnable =
            self.ledger.wanted_limit.map(|limit| limit.bytes.saturating_sub(self.ledger.pinned));
        entries.chain(pinnable.map(|bytes| bytes / PAGE_SIZE)).min().unwrap_or(0)
    }

    pub fn apply_queued(&mut self, id: u32) {
        let Ok(domain) = self.translating(id) else { return };
        let mut queues = std::mem::take(&mut domain.queued.queues);
        let needs_credit = !domain.queued.choosing.as_ref().is_some_and(Choosing::traps_nothing);
        let shares =
            CREDIT_SHARE * (queues.len().max(self.ledger.vcpus) * self.groups.len()) as u64;
        for queue in &mut queues {
            let ops = queue.take(&self.ram).unwrap_or_else(|refusal| {
                self.ledger.count_refusal(&refusal);
                Vec::new()
            });
            if ops.is_empty() && (!needs_credit || u64::from(queue.unspent) == MAX_CREDIT) {
                continue;
            }
            for op in &ops {
                if let Err(refusal) = self.apply_on_credit(id, op, queue) {
                    self.ledger.count_refusal(&refusal);
                }
            }
            let healthy = self.translating(id).is_ok_and(|it| it.queued.unpinned.is_empty());
            if !healthy {
                self.trap_for_unpinned(id);
            }
            let left = if healthy && needs_credit { self.pages_left() } else { 0 };
            let wanted = (left / shares).min(MAX_CREDIT).saturating_sub(queue.unspent.into());
            let pages = wanted.min((left / CREDIT_SHARE).saturating_sub(self.ledger.credit));
            if pages > 0 || !ops.is_empty() {
                self.ledger.credit += pages;
                queue.answer(&self.ram, pages as u32);
            }
        }
        if let Some(domain) = self.domains.get_mut(&id) {
            domain.queued.queues = queues;
        }
    }

    fn apply_on_credit(
        &mut self,
        id: u32,
        op: &wire::Op,
        queue: &mut MapQueue,
    ) -> Result<(), Refusal> {
        if op.r#type != wire::OP_MAP || op.pages > queue.unspent {
            return Err(Refusal::Invalid("a queued operation is no map, or exceeds its credit"));
        }
        queue.unspent -= op.pages;
        self.ledger.credit -= u64::from(op.pages);
        self.ledger.counters.queued_maps += 1;
        self.map_or_keep(id, request::op_mapping(op)?)
    }

    fn map_or_keep(&mut self, id: u32, mapping: Mapping) -> Result<(), Refusal> {
        let result = self.map(id, mapping);
        if let Err(
            Refusal::Host(_)
            | Refusal::PinLimit(_)
            | Refusal::MappingLimit(_)
            | Refusal::SpaceLimit(_)
            | Refusal::TableLimit,
        ) = result
        {
            self.translating(id)?.queued.unpinned.push(mapping);
        }
        result
    }

    /// Returns whether this write to a doorbell may go to the device now.
    pub fn prepare_doorbell(&mut self, endpoint: u32, queue: &Queue, data: &[u8]) -> bool {
        self.ledger.counters.doorbells += 1;
        let member = self.groups.member(endpoint);
        let Some(id) = member.and_then(|member| member.domain) else { return true };
        self.count_exit(id, Some(queue.role));
        self.apply_queued(id);
        let Ok(domain) = self.translating(id) else { return true };
        if domain.queued.unpinned.is_empty() {
            return true;
        }
        // The first failure stands for the rest, which keeps a doorbell short.
        while let Some(mapping) = self.translating(id).ok().and_then(|it| it.queued.unpinned.pop())
        {
            if self.map_or_keep(id, mapping).is_err() {
                break;
            }
        }
        self.ring_or_withhold(id, endpoint, queue.doorbell().into(), data)
    }

    fn ring_or_withhold(&mut self, id: u32, endpoint: u32, offset: u64, data: &[u8]) -> bool {
        let endpoint = self.groups.member(endpoint).map(|member| &member.endpoint);
        let Some((name, Some(trap))) = endpoint
            .map(|it| (it.name.clone(), it.trapped.as_ref().map(|trapped| trapped.trap.clone())))
        else {
            return true;
        };
        let Some(QueuedMaps { unpinned, withheld, .. }) =
            self.domains.get_mut(&id).map(|it| &mut it.queued)
        else {
            return true;
        };
        withheld.retain(|(other, at, _)| !(other.is_of_same_device(&trap) && *at == offset));
        let Some(Mapping { first, .. }) = unpinned.last() else {
            withheld.drain(..).for_each(|(trap, at, data)| trap.device.write_bar(0, at, &data));
            return true;
        };
        guest_warn!(
            "{name}: the doorbell at {offset:#x} is withheld, because {first:#x} cannot be pinned"
        );
        withheld.push((trap, offset, data.into()));
        self.ledger.stopped.insert(name);
        self.ledger.counters.withheld_doorbells += 1;
        false
    }
}
