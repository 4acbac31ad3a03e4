//! A page stays reachable after its last use, until the cap or its idle time evicts it.

use crate::{Definition, Exposure, Hazard, Key, Pooled, Reach};

pub static POLICY: Definition = Definition {
    name: "persistent",
    wire_id: 3,
    stops: &[Hazard::BadAddress],
    pins: "the working set",
    exits: "none",
    reach: Reach::Mapped,
    pooled: Pooled::Nothing,
    exposes: Exposure::PAGES,
    takes_back_unmaps: true,
    keeps_pages: true,
    can_queue_maps: true,
    always_defers_unmaps: true,
    keys: &[
        Key::Granule,
        Key::Cap,
        Key::Idle,
        Key::Maps,
        Key::Allocator,
        Key::MaxPinned,
        Key::OnFault,
    ],
};
