//! A buffer is reachable from map to unmap, at an address of its own.

use crate::{Definition, Fault, Key};

pub static POLICY: Definition = Definition {
    name: "single-use",
    wire_id: 1,
    stops: &[Fault::BadAddress, Fault::BadDevice, Fault::NextOwner],
    pins: "what is in flight",
    exits: "per map or doorbell, and per flush",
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
