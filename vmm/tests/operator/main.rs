//! The operator's commands, against real tenants that need neither KVM nor a device.

mod api;
mod checking;
mod ended;
mod engine;
mod exporter;
mod files;
mod fleet;
mod kubernetes;
mod seeing;
mod standing_in;
mod stopping;
mod switching;
