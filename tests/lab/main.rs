//! Tests that boot guests. They run on the emulated host, one at a time: see docs/testing.md.

mod amd_host;
mod any_engine;
mod bad_input;
mod bare_metal;
mod cluster_host;
mod disks;
mod embedded;
mod external;
mod failing_calls;
mod fleet_host;
mod flood;
mod narrow_host;
mod pair_host;
mod preparing;
mod probing;
mod serve;
mod standing_in;
mod stock_driver;
mod stored_snapshots;
mod twin_host;
mod unremapped_host;
mod virtual_functions;
mod wide_host;
