//! As `bounce`, but a bulk sender's pages and recycled receive pages are mapped themselves. Every
//! page is unmapped before it gets another owner.

use crate::{Definition, Exposure, Hazard, Key, Pooled, Reach};

pub static POLICY: Definition = Definition {
    name: "recycle",
    wire_id: 6,
    stops: &[Hazard::BadAddress, Hazard::BadDevice, Hazard::NextOwner],
    pins: "the pools, socket pages and receive pages",
    exits: "none for a copy or a recycled page; two for any other buffer",
    reach: Reach::Mapped,
    pooled: Pooled::WhatIsNotRecycled,
    exposes: Exposure::PAGES,
    takes_back_unmaps: false,
    keeps_pages: true,
    can_queue_maps: false,
    always_defers_unmaps: false,
    keys: &[Key::Cap, Key::Idle, Key::MaxPinned, Key::OnFault],
};
