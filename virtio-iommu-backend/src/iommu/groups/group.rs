//! Endpoints that the host cannot isolate from each other.
//!
//! A group has one container, so it has one mode at a time. A member that the guest has put
//! elsewhere has its gate closed meanwhile.

use std::sync::Arc;

use ringfence_policies::Exposure;

use super::{Driver, Endpoint, Gate, Mode};
use crate::iommu::Refusal;
use crate::iommu::container::Container;
use crate::iommu::ledger::Ledger;
use crate::iommu::mappings::Mapping;
use crate::iommu::software::{Lendable, Lender, Nic};
use crate::ram::GuestRam;

pub struct Member {
    pub endpoint: Endpoint,
    pub gate: Arc<Gate>,
    pub domain: Option<u32>,
    pub driver: Option<Driver>,
    /// While its descriptors are checked.
    pub nic: Option<Nic>,
    /// Whether its group has lost its mappings to a quarantine.
    pub is_withdrawn: bool,
    /// The member's index when the group was made.
    place: usize,
}

/// The frontend's word on what a group's drivers have mapped.
#[derive(Clone, Copy, Default)]
pub struct Holdings {
    /// What is exposed by the buffers that a restart of the drivers would leave mapped.
    pub lasting: Exposure,
    /// Buffers from an earlier policy that expose more than the present one does.
    pub wider: u64,
    /// The policy would give sockets pages that stay mapped, but the guest cannot.
    pub lacks_socket_pages: bool,
}

pub struct Group {
    /// Never used again for another group.
    pub number: u32,
    pub container: Container,
    pub members: Vec<Member>,
    mode: Mode,
    /// Empty in any mode but [`Mode::Checked`].
    pub memory: Lendable,
    pub holdings: Holdings,
}

impl Group {
    pub fn new(number: u32, container: Container, endpoints: Vec<Endpoint>) -> Self {
        let memory = Lendable::new(container.limits());
        let member = |(place, endpoint)| Member {
            gate: Arc::new(Gate::of(&endpoint)),
            endpoint,
            place,
            domain: None,
            driver: None,
            nic: None,
            is_withdrawn: false,
        };
        let members = endpoints.into_iter().enumerate().map(member).collect();
        let holdings = Holdings::default();
        Self { number, container, members, mode: Mode::Blocked, memory, holdings }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Where this member's shadow rings go.
    pub fn shadow_area(&self, member: usize) -> u64 {
        self.memory.pages.shadow_area() + self.members[member].place as u64 * Nic::SHADOW_SPAN
    }

    /// Returns what `work` does, and an error if all DMA has to halt.
    pub fn with_lender<T>(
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

    pub fn close_gates(&self) {
        self.members.iter().for_each(|member| member.gate.set_open(false));
    }

    /// Closes every gate, and replaces what the container holds. A failure leaves the group blocked.
    pub fn enter(
        &mut self,
        mode: Mode,
        mappings: &[Mapping],
        ram: &GuestRam,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        self.close_gates();
        self.mode = Mode::Blocked;
        // What an unmap leaves behind here goes with the rest.
        let _ = self.with_lender(ram, ledger, |members, lender| {
            let nics = members.iter_mut().filter_map(|member| member.nic.as_mut());
            nics.for_each(|nic| nic.stop(lender));
        });
        self.memory = Lendable::new(self.container.limits());
        self.container.clear(ledger)?;
        if let Err(refusal) = self.add(mappings, ram, ledger) {
            self.container.clear(ledger)?;
            return Err(refusal);
        }
        self.mode = mode;
        Ok(())
    }

    /// Stops at the first that fails.
    pub fn add(
        &mut self,
        mappings: &[Mapping],
        ram: &GuestRam,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        mappings.iter().try_for_each(|mapping| {
            match self.container.limits().can_map(mapping.first, mapping.last) {
                true => self.container.map(mapping, ram, ledger),
                false => {
                    Err(Refusal::Unsupported("a mapping lies where the host IOMMU has a hole"))
                }
            }
        })
    }
}
