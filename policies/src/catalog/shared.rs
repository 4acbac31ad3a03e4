//! A page is reachable while any buffer in it is mapped.

use crate::{Definition, Fault, Key};

pub static POLICY: Definition = Definition {
    name: "shared",
    wire_id: 2,
    stops: &[Fault::BadAddress, Fault::BadDevice, Fault::NextOwner],
    pins: "what is in flight",
    exits: "per doorbell or first user of a page, and per flush",
    maps_all_ram: false,
    checks_descriptors: false,
    keys: &[
        Key::Invalidation,
        Key::Batch,
        Key::Delay,
        Key::Maps,
        Key::Poll,
        Key::Allocator,
        Key::MaxPinned,
        Key::OnFault,
    ],
};
