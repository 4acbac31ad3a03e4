//! What a guest can do on plain QEMU, with ordinary passthrough and Linux's own balloon.
//! As a tenant it can do the same, or ringfence refuses by name.

mod balloon;
mod console;
mod disks;
mod pci;
