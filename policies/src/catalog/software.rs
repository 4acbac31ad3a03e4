//! A buffer is reachable through one descriptor, which the host has checked against its grant.

use crate::{Definition, Fault, Key};

pub static POLICY: Definition = Definition {
    name: "software",
    wire_id: 4,
    stops: &[Fault::BadAddress, Fault::InvalidUse, Fault::Overrun],
    pins: "the working set",
    exits: "per doorbell",
    maps_all_ram: false,
    checks_descriptors: true,
    keys: &[Key::Cap, Key::Idle, Key::MaxPinned, Key::OnFault],
};
