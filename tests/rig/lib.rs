//! The backend between a fake guest and a fake host. Property tests and fuzzers share its checks.

pub mod driver;
pub mod fake_host;
pub mod fake_nic;
pub mod invariants;
pub mod model;
pub mod rings;
pub mod tenant;
pub mod transport;
