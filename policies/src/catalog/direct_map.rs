//! All RAM is mapped and pinned for as long as the guest runs.

use crate::{Definition, Key};

pub static POLICY: Definition = Definition {
    name: "direct-map",
    wire_id: 0,
    stops: &[],
    pins: "all RAM",
    exits: "none",
    maps_all_ram: true,
    checks_descriptors: false,
    keys: &[Key::MaxPinned, Key::OnFault],
};
