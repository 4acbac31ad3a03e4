//! Tests that boot guests. They run on the emulated host, one at a time: see docs/testing.md.

mod bad_input;
mod bare_metal;
mod disks;
mod dma_api;
mod engine;
mod fault_matrix;
mod flushing;
mod limits;
mod narrow_host;
mod nics;
mod persistent;
mod stock_driver;
mod unremapped_host;
