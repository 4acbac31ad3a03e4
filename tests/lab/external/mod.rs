//! Tests that need programs from no package registry. `ci/lab/lab` skips each without its own.

mod balloon;
mod ch_remote;
mod checks;
mod engine;
mod firmware;
pub mod fleet;
mod guides;
mod kata;
mod kicker;
mod kvm_unit_tests;
mod moving_calls;
mod stand_in;
pub mod systemd;
mod upgrading;
