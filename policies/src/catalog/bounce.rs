//! The device gets a copy of a buffer, in a pool that stays mapped. What a driver shares with its
//! device is mapped in place instead, until its unmap.

use crate::{Definition, Fault, Key};

pub static POLICY: Definition = Definition {
    name: "bounce",
    wire_id: 5,
    stops: &[Fault::BadAddress, Fault::BadDevice, Fault::Overrun, Fault::NextOwner],
    pins: "the pools, and what is in place",
    exits: "none, but it copies",
    maps_all_ram: false,
    checks_descriptors: false,
    keys: &[Key::Granule, Key::Cap, Key::Idle, Key::MaxPinned, Key::OnFault],
};
