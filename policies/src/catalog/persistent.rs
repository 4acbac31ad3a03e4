//! A page stays reachable after its last use, until the cap or its idle time evicts it.

use crate::{Definition, Fault, Key};

pub static POLICY: Definition = Definition {
    name: "persistent",
    wire_id: 3,
    stops: &[Fault::BadAddress],
    pins: "the working set",
    exits: "none",
    maps_all_ram: false,
    checks_descriptors: false,
    keys: &[Key::Granule, Key::Cap, Key::Idle, Key::Allocator, Key::MaxPinned, Key::OnFault],
};
