//! Taking memory from a running guest, and giving it back. Each function may block.

use std::thread;
use std::time::{Duration, Instant};

use ringfence_backend::iommu::Iommu;
use ringfence_policies::options::format_size;
use serde::{Deserialize, Serialize};

use super::{Failure, Tenant};

const GLANCE: Duration = Duration::from_millis(100);

/// The body of cloud-hypervisor's `vm.resize`.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct VmResize {
    pub desired_balloon: Option<u64>,
    pub desired_ram: Option<u64>,
    pub desired_vcpus: Option<u64>,
}

fn set_balloon(iommu: &Iommu, size: u64, ram: u64) -> Result<(), Failure> {
    // Memory can always be given back, even to a guest that is between two boots.
    let takes_more = size > iommu.balloon().map_or(0, |it| it.wanted_bytes);
    let follows = if takes_more { iommu.check_follows_balloon() } else { Ok(()) };
    follows.and_then(|()| iommu.set_balloon(size, ram)).map_err(Failure::refusal)
}

/// `vm.resize`, on the control socket and on `--api-socket`. It returns once the guest has been asked.
/// `resize_machine` gets the rest of the request. If that fails, the balloon gets its earlier size back.
pub fn resize_vm(
    iommu: &Iommu,
    ram: u64,
    wish: VmResize,
    resize_machine: impl FnOnce(VmResize) -> bool,
) -> Result<(), Failure> {
    let before = iommu.balloon().map_or(0, |it| it.wanted_bytes);
    if let Some(size) = wish.desired_balloon {
        set_balloon(iommu, size, wish.desired_ram.unwrap_or(ram))?;
    }
    if !resize_machine(VmResize { desired_balloon: None, ..wish }) && wish.desired_balloon.is_some()
    {
        iommu.set_balloon(before, u64::MAX).map_err(Failure::refusal)?;
    }
    Ok(())
}

/// `ringfence resize`. It returns once the guest has this much RAM left.
pub fn resize(tenant: &Tenant, size_bytes: u64, patience: Duration) -> Result<(), Failure> {
    let (ram, start) = (tenant.engine.memory_bytes(), Instant::now());
    let size = ram.checked_sub(size_bytes).ok_or(Failure::refusal(format!(
        "its guest has only {} of RAM; on cloud-hypervisor, add more with `ch-remote resize --memory`",
        format_size(ram)
    )))?;
    set_balloon(&tenant.engine.iommu(), size, ram)?;
    loop {
        let balloon = tenant.engine.iommu().status().balloon.unwrap_or_default();
        if balloon.held_bytes == balloon.wanted_bytes {
            return Ok(());
        } else if start.elapsed() >= patience {
            let has = format_size(ram.saturating_sub(balloon.held_bytes) >> 20 << 20);
            let why =
                balloon.reason.unwrap_or("it goes on trying, with whatever it can spare".into());
            return Err(Failure::late(
                tenant.why_late(&format!("its guest has {has} so far; {why}")),
            ));
        }
        thread::sleep(GLANCE);
    }
}
