//! What a tenant needs of its engine while the guest runs.

use std::path::PathBuf;
use std::sync::Arc;

use ringfence_backend::iommu::Iommu;

/// Any thread may call these methods, from the engine's `build` until the process ends.
pub trait GuestControl: Send + Sync {
    fn vcpus(&self) -> u16;
    fn memory_bytes(&self) -> u64;
    fn iommu(&self) -> Arc<Iommu>;
    /// The images that the guest cannot write until the host has room.
    fn full_disks(&self) -> Vec<PathBuf> {
        Vec::new()
    }
    /// What the guest has written to all its disks, or `None` if some are out of sight. It may block for a moment.
    fn bytes_written(&self) -> Option<u64> {
        None
    }
    /// Asks the guest to power off. Returns whether there still is a guest. It may block.
    fn press_power_button(&self) -> bool;
    /// False if someone else runs the guest. The next four methods are then never called.
    fn controls_guest(&self) -> bool {
        true
    }
    /// Whether the guest can boot again after it has powered off.
    fn outlasts_a_power_off(&self) -> bool {
        true
    }
    /// Fails if the files that the guest boots from are unfit by now. It may block.
    fn prepare_reboot(&self) -> anyhow::Result<()> {
        Ok(())
    }
    /// Boots the guest again without asking it. It may block.
    fn reset(&self) -> anyhow::Result<()>;
    /// Ends a pause that did not come from the tenant's `Life`. It may block.
    fn resume(&self) {}
    /// Ends the tenant without waiting for its guest.
    fn stop(&self);
}
