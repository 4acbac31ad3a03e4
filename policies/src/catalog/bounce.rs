//! The device gets a copy of a buffer, in a pool that stays mapped. What a driver shares with its
//! device is mapped in place instead, until its unmap.

use crate::{Definition, Exposure, Hazard, Key, Reach};

pub static POLICY: Definition = Definition {
    name: "bounce",
    wire_id: 5,
    stops: &[
        Hazard::BadAddress,
        Hazard::BadDevice,
        Hazard::Overrun,
        Hazard::NextOwner,
        Hazard::NeighbourRead,
        Hazard::SharedInfo,
    ],
    pins: "the pools, and what is in place",
    exits: "none, but it copies",
    reach: Reach::Mapped,
    exposes: Exposure::ITSELF,
    takes_back_unmaps: false,
    keys: &[Key::Granule, Key::Cap, Key::Idle, Key::MaxPinned, Key::OnFault],
};
