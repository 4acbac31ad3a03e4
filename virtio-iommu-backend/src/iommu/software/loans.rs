//! Lending a buffer to the NIC: a claim on its grant, and its pages in the host IOMMU.

use ringfence_policies::PAGE_SIZE;
use ringfence_policies::nic::Buffer;

use super::grants::{Claim, Grants};
use super::pages::Pages;
use super::reason::Reason;
use crate::host_iommu::HostLimits;
use crate::iommu::container::Container;
use crate::iommu::ledger::Ledger;
use crate::iommu::{Refusal, wire};
use crate::ram::GuestRam;

/// What the NICs of one group may use, and do.
pub struct Lendable {
    pub grants: Grants,
    pub pages: Pages,
}

impl Lendable {
    pub fn new(limits: &HostLimits) -> Self {
        Self { grants: Grants::default(), pages: Pages::new(limits) }
    }
}

pub struct Lender<'a> {
    pub memory: &'a mut Lendable,
    pub container: &'a mut Container,
    pub ram: &'a GuestRam,
    pub ledger: &'a mut Ledger,
    /// Why all DMA has to halt, if it has to.
    pub halted: Option<String>,
}

pub struct Loan {
    pub claim: Claim,
    /// What the NIC is told.
    pub host_address: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Return {
    Used,
    /// The driver may post the buffer again.
    Unused,
    /// The NIC may still be at it, so its pages go at once.
    Recalled,
}

fn pages_of(address: u64, length: u64) -> impl Iterator<Item = u64> {
    (address - address % PAGE_SIZE..address + length).step_by(PAGE_SIZE as usize)
}

impl Lender<'_> {
    /// Passes a result on, and notes if it halts DMA.
    pub fn checked<T>(&mut self, result: Result<T, Refusal>) -> Result<T, Reason> {
        if let Err(Refusal::Halted(why)) = &result {
            self.halted = Some(why.clone());
        }
        result.map_err(Reason::Unmappable)
    }

    pub fn lend(&mut self, address: u64, buffer: Buffer) -> Result<Loan, Reason> {
        let needs = if buffer.written { wire::GRANT_F_WRITE } else { wire::GRANT_F_READ };
        let claim = self.memory.grants.claim(self.ram, address, buffer.length.into(), needs)?;
        for (got, phys) in pages_of(claim.phys, claim.length).enumerate() {
            let pages = &mut self.memory.pages;
            let result = pages.get(phys, buffer.written, self.container, self.ram, self.ledger);
            if let Err(reason) = self.checked(result) {
                let pages = &mut self.memory.pages;
                for phys in pages_of(claim.phys, claim.length).take(got) {
                    pages.put(pages.address_of(phys, buffer.written));
                }
                self.memory.grants.release(self.ram, claim, false);
                return Err(reason);
            }
        }
        Ok(Loan { claim, host_address: self.memory.pages.address_of(claim.phys, buffer.written) })
    }

    pub fn end(&mut self, loan: Loan, outcome: Return) {
        for address in pages_of(loan.host_address, loan.claim.length) {
            if self.memory.pages.put(address) && outcome == Return::Recalled {
                let result = self.memory.pages.unmap(&[address], self.container, self.ledger);
                let _ = self.checked(result);
            }
        }
        self.memory.grants.release(self.ram, loan.claim, outcome == Return::Used);
    }

    pub fn evict_all(&mut self) {
        loop {
            let evicted = self.memory.pages.evict(0, self.container, self.ledger);
            if !matches!(self.checked(evicted), Ok(1..)) {
                return;
            }
        }
    }

    pub fn sweep(&mut self) {
        let result = self.memory.pages.sweep(self.container, self.ledger);
        let _ = self.checked(result);
    }
}
