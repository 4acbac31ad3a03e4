//! A page is reachable while any buffer in it is mapped.

use crate::{Definition, Exposure, Hazard, Key, Pooled, Reach};

pub static POLICY: Definition = Definition {
    name: "shared",
    wire_id: 2,
    stops: &[Hazard::BadAddress, Hazard::BadDevice, Hazard::NextOwner, Hazard::SocketBytes],
    pins: "what is in flight",
    exits: "per doorbell or first user of a page, and per flush",
    reach: Reach::Mapped,
    pooled: Pooled::Nothing,
    exposes: Exposure::PAGES,
    takes_back_unmaps: true,
    keeps_pages: false,
    can_queue_maps: true,
    always_defers_unmaps: false,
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
