//! ringfence's protection policies: what each stops, what it keeps mapped, and its settings.
//!
//! ```
//! let policy: ringfence_policies::Policy = "shared,invalidation=deferred".parse().unwrap();
//! assert_eq!(policy.name(), "shared");
//! ```
#![forbid(unsafe_code)]

mod advice;
mod budget;
mod catalog;
mod copying;
mod cost;
mod definition;
mod doorbell_choice;
mod limits;
mod negotiation;
pub mod nic;
pub mod options;
mod policy;
pub mod prices;
mod settings;
mod transition;
mod trapping;

pub use budget::{FitError, HostResources, PinLimit, PinLimiter};
pub use catalog::POLICIES;
pub use copying::{BufferKind, Copying, Uncopied};
pub use cost::{Cost, Load, Setting};
pub use definition::{Definition, Hazard, Pooled, Reach};
pub use doorbell_choice::DoorbellChoice;
pub use limits::{Limits, NotAllowed};
pub use negotiation::{Guest, InForce};
pub use policy::Policy;
pub use settings::{Allocator, Copies, Invalidation, Key, Maps, OnFault, Settings};
pub use transition::{Exposure, Way};
pub use trapping::{NoProfile, Trapping};

/// The unit in which the frontend maps memory.
pub const PAGE_SIZE: u64 = 4096;
