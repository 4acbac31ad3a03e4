//! As `shared` for what the device only reads, and as `bounce` for all else.

use crate::{Definition, Exposure, Hazard, Key, Pooled, Reach};

pub static POLICY: Definition = Definition {
    name: "mixed",
    wire_id: 31,
    stops: &[Hazard::BadAddress, Hazard::BadDevice, Hazard::Overrun, Hazard::NextOwner, Hazard::SharedInfo],
    pins: "the pools, and what is being sent",
    exits: "per first and last user of a page that is sent",
    reach: Reach::Mapped,
    pooled: Pooled::Copies,
    exposes: Exposure::ITSELF.union(Exposure::READS).union(Exposure::UNCOPIED),
    takes_back_unmaps: false,
    keeps_pages: true,
    can_queue_maps: false,
    always_defers_unmaps: false,
    keys: &[Key::Cap, Key::Idle, Key::MaxPinned, Key::OnFault],
};
