//! All RAM is mapped and pinned for as long as the guest runs.

use crate::{Definition, Exposure, Key, Pooled, Reach};

pub static POLICY: Definition = Definition {
    name: "direct-map",
    wire_id: 0,
    stops: &[],
    pins: "all RAM",
    exits: "none",
    reach: Reach::AllRam,
    pooled: Pooled::Nothing,
    exposes: Exposure::ALL,
    takes_back_unmaps: false,
    keeps_pages: false,
    can_queue_maps: false,
    always_defers_unmaps: true,
    keys: &[Key::MaxPinned, Key::OnFault],
};
