//! The device gets a copy of each buffer that is known to be safe to copy, in a pool that stays
//! mapped. Any other buffer is mapped in place until its unmap, as under strict `single-use`.

use crate::{Definition, Exposure, Hazard, Key, Pooled, Reach};

pub static POLICY: Definition = Definition {
    name: "bounce",
    wire_id: 5,
    stops: &[
        Hazard::BadAddress,
        Hazard::BadDevice,
        Hazard::Overrun,
        Hazard::NextOwner,
        Hazard::NeighbourRead,
        Hazard::SharedInfo,
        Hazard::SocketBytes,
    ],
    pins: "the pools, and what is in place",
    exits: "none for a copy; two for a buffer in place",
    reach: Reach::Mapped,
    pooled: Pooled::Copies,
    exposes: Exposure::ITSELF.union(Exposure::UNCOPIED),
    takes_back_unmaps: false,
    keeps_pages: true,
    can_queue_maps: false,
    always_defers_unmaps: false,
    keys: &[Key::Copy, Key::Granule, Key::Cap, Key::Idle, Key::MaxPinned, Key::OnFault],
};
