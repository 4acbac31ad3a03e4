//! A buffer is reachable from map to unmap, at an address of its own.

use crate::{Definition, Fault, Key};

pub static POLICY: Definition = Definition {
    name: "single-use",
    wire_id: 1,
    stops: &[Fault::BadAddress, Fault::BadDevice],
    maps_all_ram: false,
    keys: &[Key::Invalidation, Key::Batch, Key::Delay, Key::Allocator, Key::MaxPinned],
};
