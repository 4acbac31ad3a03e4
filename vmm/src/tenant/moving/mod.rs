//! Sending a running guest to another tenant: on another host, or on this one for an upgrade.
//! The receiving side is `snapshot::Saved`, because a guest arrives as a snapshot does.

mod audience;
mod copying;
mod departure;
mod destination;
mod migrating;
mod upgrading;

pub use departure::Wish;
pub use destination::{Destination, offer};
pub use migrating::{migrate, send_for_client};
pub use upgrading::upgrade;
