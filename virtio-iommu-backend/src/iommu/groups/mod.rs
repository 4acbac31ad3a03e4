//! A tenant's devices, in the groups that the host can isolate.

use std::ops::{Deref, DerefMut, RangeInclusive};

use ringfence_policies::{HostResources, PAGE_SIZE};

use super::container::Container;
use super::ledger::Ledger;
use super::{Refusal, probe};
use crate::host_iommu::HostIommu;

mod driver;
mod endpoint;
mod gate;
mod group;
mod mode;
mod report;
mod trapping;

pub use driver::Driver;
pub use endpoint::Endpoint;
pub use gate::Gate;
pub use group::{Group, Holdings, Member};
pub use mode::{Mode, Rules};

pub const MAX_ENDPOINTS: usize = 32;

#[derive(Default)]
pub struct Groups {
    all: Vec<Group>,
    ever_added: u32,
}

impl Deref for Groups {
    type Target = [Group];

    fn deref(&self) -> &[Group] {
        &self.all
    }
}

impl DerefMut for Groups {
    fn deref_mut(&mut self) -> &mut [Group] {
        &mut self.all
    }
}

impl Groups {
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.iter().flat_map(|group| &group.members)
    }

    /// The endpoint's group, and its place among the members.
    pub fn position(&self, id: u32) -> Option<(usize, usize)> {
        self.iter().enumerate().find_map(|(index, group)| {
            Some((index, group.members.iter().position(|member| member.endpoint.id == id)?))
        })
    }

    pub fn member(&self, id: u32) -> Option<&Member> {
        self.members().find(|member| member.endpoint.id == id)
    }

    /// Finds a member by the address that the guest knows.
    pub fn at(&self, guest_address: u32) -> Option<&Member> {
        self.members().find(|member| member.gate.guest_address() == guest_address)
    }

    /// Moves a member to this address. Any member that had the address takes the one that comes free.
    pub fn place(&self, id: u32, guest_address: u32) {
        let Some(Member { gate, .. }) = self.member(id) else { return };
        self.at(guest_address).inspect(|it| it.gate.set_guest_address(gate.guest_address()));
        gate.set_guest_address(guest_address);
    }

    /// Finds an endpoint that the guest can see. Returns its group, and its place among the members.
    pub fn find(&self, guest_address: u32) -> Result<(usize, usize), Refusal> {
        let member = self.at(guest_address).filter(|member| !member.endpoint.hidden);
        member
            .and_then(|it| self.position(it.endpoint.id))
            .ok_or(Refusal::NoEndpoint(guest_address))
    }

    /// The addresses that lie within every group's first and last.
    pub fn input_range(&self) -> RangeInclusive<u64> {
        let spans = self.iter().map(|group| group.container.limits().span());
        spans.fold(0..=u64::MAX, |all, span| {
            *all.start().max(span.start())..=*all.end().min(span.end())
        })
    }

    pub fn page_sizes(&self) -> u64 {
        let sizes = self.iter().map(|group| group.container.limits().page_sizes);
        sizes.fold(!(PAGE_SIZE - 1), |all, sizes| all & sizes)
    }

    pub fn resources(&self, memlock: Option<u64>, max_pinned: Option<u64>) -> HostResources {
        let mappings = self.iter().map(|group| group.container.limits().max_mappings).min();
        HostResources {
            memlock,
            max_pinned,
            mappings: mappings.unwrap_or(u16::MAX.into()),
            address_spaces: self.len().max(1) as u32,
            address_bits: u64::BITS - self.input_range().end().leading_zeros(),
        }
    }

    /// Returns the new group's index. It starts blocked.
    pub fn add(
        &mut self,
        host: Box<dyn HostIommu>,
        endpoints: Vec<Endpoint>,
    ) -> Result<usize, Refusal> {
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
        self.ever_added += 1;
        self.all.push(Group::new(self.ever_added, Container::new(host), endpoints));
        Ok(self.len() - 1)
    }

    pub fn close(&mut self, index: usize, ledger: &mut Ledger) {
        self.all.remove(index).container.close(ledger);
    }
}
