//! Tests that need programs from no package registry. Each skips, and says so, without its own.

mod balloon;
mod ch_remote;
mod checks;
mod engine;
pub mod fleet;
mod kata;
mod kvm_unit_tests;
mod stand_in;
mod systemd;
