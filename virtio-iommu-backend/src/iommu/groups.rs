//! Endpoints, in the groups that the host can isolate.
//!
//! A group has one container, so it shows one domain at a time. A member that is attached to
//! another domain, or to none, has its gate closed meanwhile.

use std::sync::Arc;

use super::Refusal;
use super::container::{Container, Ledger};
use super::mappings::Mapping;
use crate::host_iommu::DmaGate;
use crate::ram::GuestRam;

pub const MAX_ENDPOINTS: usize = 32;

/// A device behind the IOMMU.
#[derive(Clone)]
pub struct Endpoint {
    /// Its guest PCI address: bus << 8 | device << 3 | function.
    pub id: u32,
    /// What status and logs call it.
    pub name: String,
    pub gate: Arc<dyn DmaGate>,
    /// The guest sees no IOMMU in front of it, and it reaches all RAM.
    pub hidden: bool,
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
}

pub struct Group {
    /// Never used again for another group.
    pub number: u32,
    pub container: Container,
    pub members: Vec<Member>,
    /// What the container holds.
    pub view: View,
}

impl Group {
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
        self.close_gates();
        self.view = View::Blocked;
        self.container.clear(ledger)?;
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
