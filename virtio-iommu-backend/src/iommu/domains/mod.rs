//! The guest's domains, and the rule that each group's container holds exactly what they say.
//! A request that fails changes nothing. Where that cannot be kept, all DMA halts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ringfence_policies::Reach;

use super::Refusal;
use super::groups::{Endpoint, Group, Groups, Holdings, Mode};
use super::ledger::Ledger;
use super::mappings::{Mapping, Mappings};
use super::page_tables::TableLimit;
use crate::host_iommu::HostIommu;
use crate::ram::{self, GuestRam};

mod attachment;
mod choosing;
mod giving_back;
mod quarantine;
mod queued_maps;
mod translation;
mod validation;

#[derive(Default)]
struct Domain {
    bypass: bool,
    mappings: Mappings,
    queued: queued_maps::QueuedMaps,
}

#[derive(Default)]
pub struct Domains {
    ram: Arc<GuestRam>,
    pub groups: Groups,
    /// A domain lasts while an endpoint is attached to it, which bounds their number.
    domains: BTreeMap<u32, Domain>,
    /// The policy's. With where the guest puts an endpoint, it gives the group its mode.
    reach: Reach,
    /// Whether an endpoint that is attached to no domain reaches all RAM.
    bypass: bool,
    /// Why no domain gets DMA, if the guest's driver cannot run the policy.
    pub barred: Option<&'static str>,
    /// Whether the policy and the guest's driver let the load decide which doorbells trap.
    pub may_choose: bool,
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

    pub fn add_group(
        &mut self,
        host: Box<dyn HostIommu>,
        endpoints: Vec<Endpoint>,
    ) -> Result<(), Refusal> {
        let index = self.groups.add(host, endpoints)?;
        self.settle(index, None).inspect_err(|_| self.groups.close(index, &mut self.ledger))
    }

    /// Stops the endpoint and forgets it. Its group goes with the last member.
    pub fn remove_endpoint(&mut self, id: u32) -> Result<(), Refusal> {
        let (group, member) = self.groups.position(id).ok_or(Refusal::NoEndpoint(id))?;
        self.with_nic(id, |nic, lender| nic.stop(lender));
        let member = self.groups[group].members.remove(member);
        member.gate.set_open(false);
        member.endpoint.gate.stop();
        let result = self.settle(group, None);
        if self.groups[group].members.is_empty() {
            self.groups.close(group, &mut self.ledger);
        }
        self.drop_unused_domains();
        result
    }

    /// Detaches every endpoint. A device whose mappings go is stopped first.
    pub fn reset(&mut self, bypass: bool) -> Result<(), Refusal> {
        for group in self.groups.iter_mut() {
            group.holdings = Holdings::default();
            for member in &mut group.members {
                member.driver = None;
                if member.domain.take().is_some() {
                    member.endpoint.gate.stop();
                }
            }
        }
        self.domains.clear();
        self.count_credit();
        self.halted = None;
        self.set_bypass(bypass)
    }

    /// `bypass` counts only where the reach allows it, here and in `reset`.
    pub fn set_bypass(&mut self, bypass: bool) -> Result<(), Refusal> {
        self.bypass = bypass && self.reach == Reach::AllRam;
        // Every group, even after one has failed.
        let results: Vec<_> =
            (0..self.groups.len()).map(|group| self.settle(group, None)).collect();
        results.into_iter().collect()
    }

    pub fn set_reach(&mut self, reach: Reach, bypass: bool) -> Result<(), Refusal> {
        self.reach = reach;
        self.set_bypass(bypass)
    }

    /// RAM may grow under running devices. If it shrinks while a domain maps or may have granted
    /// the part that goes, every endpoint is detached.
    pub fn set_ram(&mut self, new: Arc<GuestRam>) -> Result<(), Refusal> {
        let fits = |domain: &Domain| domain.mappings.iter().all(|mapping| mapping.is_in(&new));
        let shrinks = ram::regions(&self.ram).any(|old| ram::regions(&new).all(|new| new != old));
        let lost = !self.domains.values().all(fits) || shrinks && self.has_grants();
        // All RAM in each of the three kinds of access, and as much again for all else.
        self.ledger.space_limit = 4 * ram::size(&new) + (1 << 30);
        self.ledger.table_limit = TableLimit::for_ram(ram::size(&new), ram::end(&new));
        let old = std::mem::replace(&mut self.ram, new);
        let mut added = self.mappings_of(Mode::AllRam);
        added.retain(|mapping| !mapping.is_in(&old));
        let mut result = Ok(());
        for index in 0..self.groups.len() {
            let (group, ledger) = (&mut self.groups[index], &mut self.ledger);
            // If the additions fail, all RAM gets another try below, which says why.
            if group.mode() == Mode::AllRam
                && (shrinks || group.add(&added, &self.ram, ledger).is_err())
            {
                let blocked = group.enter(Mode::Blocked, &[], &self.ram, ledger);
                result = result.and(self.checked(blocked));
            }
        }
        match lost {
            true => self.reset(self.bypass),
            false => result.and(self.set_bypass(self.bypass)),
        }
    }

    /// The endpoints with a newly stopped queue.
    pub fn take_stopped(&mut self) -> Vec<u32> {
        if self.ledger.stopped.is_empty() {
            return Vec::new();
        }
        let names = std::mem::take(&mut self.ledger.stopped);
        let members = self.groups.members().filter(|member| !member.is_withdrawn);
        members
            .filter(|it| names.contains(&it.endpoint.name))
            .map(|it| it.gate.guest_address())
            .collect()
    }

    fn drop_unused_domains(&mut self) {
        let used: Vec<_> = self.groups.members().filter_map(|member| member.domain).collect();
        self.domains.retain(|id, _| used.contains(id));
        self.count_credit();
    }

    pub fn check_running(&self) -> Result<(), Refusal> {
        self.halted.clone().map_or(Ok(()), |reason| Err(Refusal::Halted(reason)))
    }

    /// Passes a result on, and halts all DMA if it says so.
    fn checked(&mut self, result: Result<(), Refusal>) -> Result<(), Refusal> {
        if let (Err(Refusal::Halted(reason)), None) = (&result, &self.halted) {
            self.halted = Some(reason.clone());
            self.groups.iter().for_each(Group::close_gates);
            for group in self.groups.iter_mut() {
                // If this fails too, the closed gates are what is left; a reset tries again.
                let _ = group.enter(Mode::Blocked, &[], &self.ram, &mut self.ledger);
            }
        }
        result
    }

    /// What a container gets when its group enters this mode.
    fn mappings_of(&self, mode: Mode) -> Vec<Mapping> {
        match mode {
            Mode::Blocked | Mode::Checked(_) => Vec::new(),
            Mode::AllRam => Mapping::of_ram(&self.ram, 0..u64::MAX, 0).unwrap_or_default(),
            Mode::Mapped(id) => {
                self.domains.get(&id).iter().flat_map(|it| it.mappings.iter()).copied().collect()
            }
        }
    }

    /// The guest-physical ranges that some device can reach. They may overlap.
    pub fn reachable(&self) -> Vec<Range<u64>> {
        let mappings = self.groups.iter().flat_map(|group| self.mappings_of(group.mode()));
        let accessible = mappings.filter(|mapping| mapping.access.read || mapping.access.write);
        let lent = self.groups.iter().flat_map(|group| group.memory.pages.reachable());
        accessible.map(|mapping| mapping.target()).chain(lent).collect()
    }

    pub fn mappings(&self) -> impl Iterator<Item = &Mapping> {
        self.domains.values().flat_map(|domain| domain.mappings.iter())
    }

    pub fn mappings_in(&self, id: u32) -> Option<&Mappings> {
        self.domains.get(&id).map(|domain| &domain.mappings)
    }

    pub fn has_bypass_domain(&self) -> bool {
        self.domains.values().any(|domain| domain.bypass)
    }
}
