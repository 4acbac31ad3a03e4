//! What a policy says of itself, and all that shared code may ask of it.

use crate::{Exposure, Key};

/// A way for DMA to go wrong inside a guest. The first three are from Willmann et al. (2008).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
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
    /// While it has a buffer, the device reads a neighbour in the same page.
    NeighbourRead,
    /// The device writes the `skb_shared_info` behind a packet, in a page that stays mapped.
    SharedInfo,
    /// The device reads a socket's outgoing bytes before the driver maps them, or after their unmap.
    SocketBytes,
}

impl Hazard {
    pub const ALL: &[Self] = &[
        Self::BadAddress,
        Self::InvalidUse,
        Self::BadDevice,
        Self::Overrun,
        Self::NextOwner,
        Self::NeighbourRead,
        Self::SharedInfo,
        Self::SocketBytes,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::BadAddress => "bad address",
            Self::InvalidUse => "invalid use",
            Self::BadDevice => "bad device",
            Self::Overrun => "overrun",
            Self::NextOwner => "a freed page's next owner",
            Self::NeighbourRead => "reading a neighbour",
            Self::SharedInfo => "writing skb_shared_info",
            Self::SocketBytes => "reading a socket's bytes early or again",
        }
    }
}

/// How the host decides what a device reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    /// All RAM may be mapped, with or without a guest driver.
    AllRam,
    /// What the guest maps.
    #[default]
    Mapped,
    /// What descriptors name, each checked against a grant. That needs a NIC profile.
    Checked,
}

/// Which buffers a device gets as copies, in pools that stay mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooled {
    Nothing,
    /// All that are safe to copy.
    Copies,
    /// The same, except a bulk sender's pages and the receive pages that a driver recycles.
    WhatIsNotRecycled,
}

/// The fixed facts of one policy.
#[derive(Debug, PartialEq, Eq)]
pub struct Definition {
    pub name: &'static str,
    /// The policy's number in the wire protocol.
    pub wire_id: u8,
    /// What it stops inside the guest. Every policy stops everything between guests.
    pub stops: &'static [Hazard],
    /// In words, for an operator: what stays pinned, and what makes the guest exit once it is warm.
    pub pins: &'static str,
    pub exits: &'static str,
    pub reach: Reach,
    pub pooled: Pooled,
    /// The most that any of its buffers exposes, with the default granule.
    pub exposes: Exposure,
    /// Whether a map can cancel its page's queued unmap, and then needs nothing of the host.
    pub takes_back_unmaps: bool,
    /// Whether what it has mapped stays mapped for reuse, up to a cap.
    pub keeps_pages: bool,
    /// Whether its maps can wait in a queue for a trapped doorbell.
    pub can_queue_maps: bool,
    /// Whether the frontend may queue unmaps without `invalidation=deferred`.
    pub always_defers_unmaps: bool,
    /// The keys that it takes.
    pub keys: &'static [Key],
}

impl Definition {
    /// Whether the guest maps pools, in which its devices get copies of buffers.
    pub fn copies(&self) -> bool {
        self.pooled != Pooled::Nothing
    }

    pub fn recycles(&self) -> bool {
        self.pooled == Pooled::WhatIsNotRecycled
    }

    pub fn stops_all_that(&self, other: &Self) -> bool {
        other.stops.iter().all(|fault| self.stops.contains(fault))
    }
}
