//! What ringfence needs as a Unix process: logging, limits, signals, sockets, locks and exit codes.

pub mod descriptors;
pub mod environment;
pub mod file_lock;
pub mod heirlooms;
pub mod installed;
pub mod line_queue;
pub mod logging;
mod name;
pub mod outcome;
pub mod rlimits;
pub mod signals;
pub mod socket;
pub mod systemd;
pub mod threads;

pub use name::{TenantName, stable_hash};
pub use socket::{Folder, Socket};
