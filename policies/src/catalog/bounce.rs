//! A buffer is never reachable. The device gets a copy, in a pool that stays mapped.

use crate::{Definition, Fault, Key};

pub static POLICY: Definition = Definition {
    name: "bounce",
    wire_id: 5,
    stops: &[Fault::BadAddress, Fault::BadDevice, Fault::Overrun],
    pins: "the pools",
    exits: "none, but it copies",
    maps_all_ram: false,
    checks_descriptors: false,
    keys: &[Key::Granule, Key::Cap, Key::Idle, Key::MaxPinned, Key::OnFault],
};
