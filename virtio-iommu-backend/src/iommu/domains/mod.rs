//! Domains and their endpoints, and the rule that the host IOMMU holds exactly what they say.
//! A request that fails changes nothing. Where that cannot be kept, all DMA halts.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ringfence_policies::{HostResources, PAGE_SIZE};

use super::container::Container;
use super::groups::{Endpoint, Group, MAX_ENDPOINTS, Member, View};
use super::ledger::Ledger;
use super::mappings::{Mapping, Mappings};
use super::{Refusal, probe};
use crate::host_iommu::HostIommu;
use crate::ram::{self, GuestRam};

mod attachment;
mod ordering;
mod quarantine;
mod report;
mod translation;
mod trapping;
mod validation;

#[derive(Default)]
struct Domain {
    bypass: bool,
    mappings: Mappings,
    ordering: ordering::Ordering,
}

#[derive(Default)]
pub struct Domains {
    ram: Arc<GuestRam>,
    groups: Vec<Group>,
    groups_ever: u32,
    /// A domain lasts while an endpoint is attached to it, which bounds their number.
    domains: BTreeMap<u32, Domain>,
    /// Whether an endpoint that is attached to no domain reaches all RAM.
    bypass: bool,
    halted: Option<String>,
    pub ledger: Ledger,
}

impl Domains {
    pub fn ram(&self) -> &Arc<GuestRam> {
        &self.ram
    }

    pub fn bypass(&self) -> bool {
        self.bypass
    }

    pub fn has_endpoints(&self) -> bool {
        !self.groups.is_empty()
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.groups.iter().flat_map(|group| &group.members)
    }

    /// The addresses that lie within every group's first and last.
    pub fn input_range(&self) -> RangeInclusive<u64> {
        let spans = self.groups.iter().map(|group| group.container.limits().span());
        spans.fold(0..=u64::MAX, |all, span| {
            *all.start().max(span.start())..=*all.end().min(span.end())
        })
    }

    pub fn page_sizes(&self) -> u64 {
        let sizes = self.groups.iter().map(|group| group.container.limits().page_sizes);
        sizes.fold(!(PAGE_SIZE - 1), |all, sizes| all & sizes)
    }

    pub fn resources(&self, memlock: Option<u64>) -> HostResources {
        let mappings = self.groups.iter().map(|group| group.container.limits().max_mappings).min();
        let bits = u64::BITS - self.input_range().end().leading_zeros();
        HostResources::new(
            memlock,
            mappings.unwrap_or(u16::MAX.into()),
            self.groups.len() as u32,
            bits,
        )
    }

    pub fn add_group(
        &mut self,
        host: Box<dyn HostIommu>,
        endpoints: Vec<Endpoint>,
    ) -> Result<(), Refusal> {
        let limits = host.limits();
        if limits.page_sizes & PAGE_SIZE == 0 || limits.holes(0..=u64::MAX).len() > probe::MAX_HOLES
        {
            return Err(Refusal::Unsupported(
                "the host IOMMU lacks 4 KiB pages or has over 32 holes",
            ));
        }
        if self.members().count() + endpoints.len() > MAX_ENDPOINTS {
            return Err(Refusal::Unsupported("a tenant can have at most 32 assigned devices"));
        }
        if endpoints.iter().any(|new| self.members().any(|old| old.endpoint.id == new.id)) {
            return Err(Refusal::Invalid("two devices have the same guest PCI address"));
        }
        self.groups_ever += 1;
        self.groups.push(Group::new(self.groups_ever, Container::new(host), endpoints));
        let result = self.settle(self.groups.len() - 1, None);
        if result.is_err() {
            self.close_group(self.groups.len() - 1);
        }
        result
    }

    /// Stops the endpoint and forgets it. Its group goes with the last member.
    pub fn remove_endpoint(&mut self, id: u32) -> Result<(), Refusal> {
        let found = self.position(|endpoint| endpoint.id == id);
        let (group, member) = found.ok_or(Refusal::NoEndpoint(id))?;
        self.with_nic(id, |nic, lender| nic.stop(lender));
        let gate = self.groups[group].members.remove(member).endpoint.gate;
        gate.set_open(false);
        gate.stop();
        let result = self.settle(group, None);
        if self.groups[group].members.is_empty() {
            self.close_group(group);
        }
        self.drop_unused_domains();
        result
    }

    fn close_group(&mut self, index: usize) {
        self.groups.remove(index).container.close(&mut self.ledger);
    }

    /// Detaches every endpoint. A device whose mappings go is stopped first.
    pub fn reset(&mut self, bypass: bool) -> Result<(), Refusal> {
        for member in self.groups.iter_mut().flat_map(|group| &mut group.members) {
            if member.domain.take().is_some() {
                member.endpoint.gate.stop();
            }
        }
        self.domains.clear();
        self.count_credit();
        self.halted = None;
        self.set_bypass(bypass)
    }

    pub fn set_bypass(&mut self, bypass: bool) -> Result<(), Refusal> {
        self.bypass = bypass;
        // Every group, even after one has failed.
        let results: Vec<_> =
            (0..self.groups.len()).map(|group| self.settle(group, None)).collect();
        results.into_iter().collect()
    }

    /// RAM may grow under running devices. If it shrinks while a domain maps or may have granted
    /// the part that goes, every endpoint is detached.
    pub fn set_ram(&mut self, new: Arc<GuestRam>) -> Result<(), Refusal> {
        let fits = |domain: &Domain| domain.mappings.iter().all(|mapping| mapping.is_in(&new));
        let shrinks = ram::regions(&self.ram).any(|old| ram::regions(&new).all(|new| new != old));
        let grants = self.groups.iter().any(|group| group.memory.grants.has_table());
        let lost = !self.domains.values().all(fits) || shrinks && grants;
        // All RAM in each of the three kinds of access, and as much again for all else.
        self.ledger.space_limit = 4 * ram::size(&new) + (1 << 30);
        let old = std::mem::replace(&mut self.ram, new);
        if lost {
            self.reset(self.bypass)?;
        }
        if ram::regions(&old).eq(ram::regions(&self.ram)) {
            return Ok(());
        }
        for group in self.groups.iter_mut().filter(|group| group.view == View::AllRam) {
            group.view = View::Blocked;
        }
        self.set_bypass(self.bypass)
    }

    /// The endpoints with a newly stopped queue.
    pub fn take_stopped(&mut self) -> Vec<u32> {
        if self.ledger.stopped.is_empty() {
            return Vec::new();
        }
        let names = std::mem::take(&mut self.ledger.stopped);
        let endpoints = self.members().map(|member| &member.endpoint);
        endpoints.filter(|endpoint| names.contains(&endpoint.name)).map(|it| it.id).collect()
    }

    pub fn name_of(&self, id: u32) -> Option<&str> {
        self.members().find(|member| member.endpoint.id == id).map(|member| &*member.endpoint.name)
    }

    fn position(&self, wanted: impl Fn(&Endpoint) -> bool) -> Option<(usize, usize)> {
        self.groups.iter().enumerate().find_map(|(index, group)| {
            Some((index, group.members.iter().position(|member| wanted(&member.endpoint))?))
        })
    }

    fn drop_unused_domains(&mut self) {
        let used: Vec<_> = self.members().filter_map(|member| member.domain).collect();
        self.domains.retain(|id, _| used.contains(id));
        self.count_credit();
    }

    fn check_running(&self) -> Result<(), Refusal> {
        self.halted.clone().map_or(Ok(()), |reason| Err(Refusal::Halted(reason)))
    }

    /// Passes a result on, and halts all DMA if it says so.
    fn checked(&mut self, result: Result<(), Refusal>) -> Result<(), Refusal> {
        if let (Err(Refusal::Halted(reason)), None) = (&result, &self.halted) {
            self.halted = Some(reason.clone());
            self.groups.iter().for_each(Group::close_gates);
            for group in &mut self.groups {
                // If this fails too, the closed gates are what is left; a reset tries again.
                let _ = group.block(&self.ram, &mut self.ledger);
            }
        }
        result
    }

    fn mappings_of(&self, view: View) -> Vec<Mapping> {
        match view {
            View::Blocked => Vec::new(),
            View::AllRam => Mapping::of_all(&self.ram, 0).unwrap_or_default(),
            View::Domain(id) => self
                .domains
                .get(&id)
                .iter()
                .flat_map(|domain| domain.mappings.iter())
                .copied()
                .collect(),
        }
    }
}
