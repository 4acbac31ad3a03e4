//! Endpoints, in the groups that the host can isolate.
//!
//! A group has one container, so it shows one domain at a time. A member that is attached to
//! another domain, or to none, has its gate closed meanwhile.

use std::sync::Arc;

use ringfence_policies::Trapping;

use super::container::Container;
use super::ledger::Ledger;
use super::mappings::Mapping;
use super::software::{Lender, Memory, Nic};
use super::{Refusal, wire};
use crate::host_iommu::DmaGate;
use crate::ram::GuestRam;
use crate::trapped::TrappedDevice;

pub const MAX_ENDPOINTS: usize = 32;

/// A device behind the IOMMU.
#[derive(Clone)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its guest PCI address: bus << 8 | device << 3 | function.
    pub id: u32,
    /// What status and logs call it.
    pub name: String,
    /// Its PCI ids, such as `8086:10c9`.
    pub model: String,
    pub gate: Arc<dyn DmaGate>,
    /// The guest sees no IOMMU in front of it, and it reaches all RAM.
    pub hidden: bool,
    /// If it has a profile.
    pub trapped: Option<Arc<TrappedDevice>>,
}

impl Endpoint {
    pub fn new(id: u32, name: String, gate: Arc<dyn DmaGate>) -> Self {
        Self { id, name, model: String::new(), gate, hidden: false, trapped: None }
    }

    /// The kinds of access that a map may have if it waits for a doorbell.
    pub(super) fn queued_access(&self) -> u32 {
        match self.trapped.as_ref().and_then(|trapped| trapped.trapping()) {
            Some(Trapping::Doorbells) => wire::MAP_F_READ | wire::MAP_F_WRITE,
            Some(Trapping::ReceiveDoorbells) => wire::MAP_F_WRITE,
            _ => 0,
        }
    }
}

/// What a device's addresses translate to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Blocked,
    AllRam,
    Domain(u32),
}

pub struct Member {
    pub endpoint: Endpoint,
    pub domain: Option<u32>,
    /// Under `software`.
    pub nic: Option<Nic>,
    /// Its index when the group was made.
    place: usize,
    pub faults: u64,
    pub quarantined: bool,
}

pub struct Group {
    /// Never used again for another group.
    pub number: u32,
    pub container: Container,
    pub members: Vec<Member>,
    /// What the container holds.
    pub view: View,
    /// What it holds instead of a domain's mappings, under `software`.
    pub memory: Memory,
}

impl Group {
    pub fn new(number: u32, container: Container, endpoints: Vec<Endpoint>) -> Self {
        let memory = Memory::new(container.limits());
        let member = |(place, endpoint)| Member {
            endpoint,
            place,
            domain: None,
            nic: None,
            faults: 0,
            quarantined: false,
        };
        let members = endpoints.into_iter().enumerate().map(member).collect();
        Self { number, container, members, view: View::Blocked, memory }
    }

    /// Where this member's shadow rings go.
    pub fn shadow_area(&self, member: usize) -> u64 {
        self.memory.pages.shadow_area() + self.members[member].place as u64 * Nic::SHADOW_SPAN
    }

    /// Returns what `work` does, and an error if all DMA has to halt.
    pub fn lending<T>(
        &mut self,
        ram: &GuestRam,
        ledger: &mut Ledger,
        work: impl FnOnce(&mut [Member], &mut Lender) -> T,
    ) -> (T, Result<(), Refusal>) {
        let (memory, container) = (&mut self.memory, &mut self.container);
        let mut lender = Lender { memory, container, ram, ledger, halted: None };
        let value = work(&mut self.members, &mut lender);
        (value, lender.halted.map_or(Ok(()), |why| Err(Refusal::Halted(why))))
    }

    /// Closes every gate, and empties the container.
    pub fn block(&mut self, ram: &GuestRam, ledger: &mut Ledger) -> Result<(), Refusal> {
        self.close_gates();
        self.view = View::Blocked;
        // What an unmap leaves behind here goes with the rest.
        let _ = self.lending(ram, ledger, |members, lender| {
            let nics = members.iter_mut().filter_map(|member| member.nic.as_mut());
            nics.for_each(|nic| nic.stop(lender));
        });
        self.memory = Memory::new(self.container.limits());
        self.container.clear(ledger)
    }

    pub fn close_gates(&self) {
        self.members.iter().for_each(|member| member.endpoint.gate.set_open(false));
    }

    /// Replaces what the container holds, with every gate closed. A failure leaves it blocked.
    pub fn show(
        &mut self,
        view: View,
        mappings: &[Mapping],
        ram: &GuestRam,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        self.block(ram, ledger)?;
        for mapping in mappings {
            let result = match self.container.limits().can_map(mapping.first, mapping.last) {
                true => self.container.map(mapping, ram, ledger),
                false => {
                    Err(Refusal::Unsupported("a mapping lies where the host IOMMU has a hole"))
                }
            };
            if let Err(refusal) = result {
                self.container.clear(ledger)?;
                return Err(refusal);
            }
        }
        self.view = view;
        Ok(())
    }
}
