//! Changing a running tenant's policy.

mod leaks;
pub mod pairs;
mod refusals;
mod without_a_gap;
