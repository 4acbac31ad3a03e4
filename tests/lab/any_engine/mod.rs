//! Tests that run on the embedded engine, and again on cloud-hypervisor if it is there.

mod bounce;
mod console_log;
mod devices;
mod disks;
mod dma_api;
mod doorbells;
mod fault_matrix;
mod faults;
mod flushing;
mod huge_pages;
mod imitations;
mod life;
mod lifecycle;
mod limits;
mod machine;
mod nics;
mod own_kernels;
mod persistent;
mod polling;
mod sandbox;
mod software;
mod stopping;
mod switching;
mod user_drivers;
mod wrong_driver;
