//! Changing a running tenant's policy.

mod leaks;
mod pairs;
mod refusals;
mod without_a_gap;
