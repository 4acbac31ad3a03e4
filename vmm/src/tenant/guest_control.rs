//! What a tenant needs of its engine while the guest runs.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use ringfence_backend::iommu::Iommu;
use ringfence_backend::vfio::AssignedDevice;

use super::snapshot::Freezer;
use crate::config::DeviceSpec;

pub const NO_HOT_PLUG: &str = "only cloud-hypervisor can add and remove devices while a guest runs; launch the tenant with --engine cloud-hypervisor";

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
    /// The release of another program that runs the guest.
    fn vmm_version(&self) -> Option<String> {
        None
    }
    /// Whether that program has been upgraded on disk.
    fn is_vmm_replaced(&self) -> bool {
        false
    }
    /// Asks the guest to power off. Returns whether there still is a guest. It may block.
    fn press_power_button(&self) -> bool;
    /// False if someone else runs the guest. The methods from here to `resume` are then never called.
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
    /// Gives the running guest a device that is on vfio-pci. It may block.
    fn add_device(&self, _: DeviceSpec) -> anyhow::Result<()> {
        anyhow::bail!(NO_HOT_PLUG)
    }
    /// Asks the guest to let go of the device with this address or id, and returns the address. It may block.
    fn remove_device(&self, _name: &str) -> anyhow::Result<String> {
        anyhow::bail!(NO_HOT_PLUG)
    }
    /// The devices that the guest has now, if those can differ from the launch's.
    fn devices(&self) -> Option<Vec<DeviceSpec>> {
        None
    }
    /// The devices that the guest has now, as they are open.
    fn assigned(&self) -> Vec<Arc<AssignedDevice>> {
        Vec::new()
    }
    /// Refuses a machine with a part whose state the engine cannot save.
    fn freezer(self: Arc<Self>) -> anyhow::Result<Box<dyn Freezer>> {
        anyhow::bail!("this engine cannot save a guest")
    }
    /// Whether the program that runs the guest can be upgraded by itself.
    fn can_replace_vmm(&self) -> bool {
        false
    }
    /// Starts the ringfence that is installed now. Returns its process id, and a connection to it.
    fn start_successor(&self) -> anyhow::Result<(u32, UnixStream)> {
        anyhow::bail!("this tenant cannot be upgraded")
    }
    /// Ends a pause at once, unless the tenant's `Life` still holds the guest. It may block.
    fn resume(&self) {}
    /// Ends the tenant without waiting for its guest.
    fn stop(&self);
}
