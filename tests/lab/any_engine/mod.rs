//! Tests that run on the embedded engine, and again on cloud-hypervisor if it is there.

mod dma_api;
mod fault_matrix;
mod flushing;
mod lifecycle;
mod limits;
mod machine;
mod nics;
mod persistent;
