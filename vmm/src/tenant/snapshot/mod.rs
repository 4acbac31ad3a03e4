//! Saving a guest, and what an engine gets to go on with one. The devices are parked first, so a saved
//! guest has no state of theirs and none of the IOMMU. `moving` sends a running guest in the same format.

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod link;
mod manifest;
mod saved;
mod saving;
mod standstill;
mod steps;
pub mod stream;

pub use link::{FramesIn, FramesOut, Link};
pub use manifest::{Handover, Manifest, Moving};
pub use saved::{Caller, Saved};
pub use saving::{Verdict, save, save_paused};
pub use standstill::{Freezer, Frozen, Report, Standstill, switch};
pub use steps::Step;

/// The two files in a snapshot's folder.
pub const TENANT_FILE: &str = "tenant.toml";
pub const GUEST_FILE: &str = "guest";
