use crate::Key;

/// A way for DMA to go wrong inside a guest. The first three are from Willmann et al. (2008).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The driver gives the device an address that it never mapped.
    BadAddress,
    /// The driver uses a mapping again after its transfer, before it unmaps.
    InvalidUse,
    /// The device goes back to a buffer that was unmapped.
    BadDevice,
    /// A transfer runs past its buffer, into a neighbour in the same page.
    Overrun,
    /// The device reads or writes a page that was unmapped and freed, and has another owner now.
    NextOwner,
}

impl Fault {
    pub const ALL: &[Self] =
        &[Self::BadAddress, Self::InvalidUse, Self::BadDevice, Self::Overrun, Self::NextOwner];

    pub fn name(self) -> &'static str {
        match self {
            Self::BadAddress => "bad address",
            Self::InvalidUse => "invalid use",
            Self::BadDevice => "bad device",
            Self::Overrun => "overrun",
            Self::NextOwner => "a freed page's next owner",
        }
    }
}

/// The fixed facts of one policy.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Definition {
    pub name: &'static str,
    /// Its number in the wire protocol.
    pub wire_id: u8,
    /// What it stops inside the guest. Every policy stops everything between guests.
    pub stops: &'static [Fault],
    /// In words, for an operator: what stays pinned, and what makes the guest exit once it is warm.
    pub pins: &'static str,
    pub exits: &'static str,
    /// Whether all RAM is mapped, with or without a guest driver.
    pub maps_all_ram: bool,
    /// Whether the host checks each descriptor against a grant, and so needs a NIC profile.
    pub checks_descriptors: bool,
    /// The keys that it takes.
    pub keys: &'static [Key],
}

impl Definition {
    pub fn stops_all_that(&self, other: &Self) -> bool {
        other.stops.iter().all(|fault| self.stops.contains(fault))
    }
}
