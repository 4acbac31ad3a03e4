//! How much of the guest's RAM the host backs. A thread measures it, because that takes long for a large guest.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use ringfence_backend::{backing, ram};
use rustix::time::{ClockId, clock_gettime};

use super::Tenant;
use super::api::HostMemory;
use crate::host::statistics::Statistics;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// The thread works for no more than this share of the time.
const DUTY_SHARE: u32 = 200;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Of this thread.
fn busy_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn measure(tenant: &Tenant, process: &mut Statistics) -> io::Result<HostMemory> {
    let ram = tenant.engine.iommu().ram();
    let (size, backing) = (ram::size(&ram), backing::measure(&ram)?);
    let own_swap = if backing.is_anonymous { process.sum(&["VmSwap:"])? << 10 } else { 0 };
    let resident_bytes = backing.resident.min(size);
    let swapped_bytes = (backing.paged_out + own_swap).min(size - resident_bytes);
    Ok(HostMemory {
        resident_bytes,
        swapped_bytes,
        returned_bytes: size - resident_bytes - swapped_bytes,
    })
}

/// Call it before the sandbox closes.
pub fn start(tenant: Arc<Tenant>) -> io::Result<()> {
    let mut process = Statistics::open("/proc/self/status")?;
    let watch = move || {
        loop {
            let start = busy_time();
            let usage = measure(&tenant, &mut process).ok();
            // Until a fleet engine has booted its VM, we have no RAM to look at.
            *tenant.host_memory.lock() = usage.filter(|_| tenant.engine.iommu().ram_bytes() > 0);
            thread::sleep(
                ((busy_time() - start) * DUTY_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            );
        }
    };
    thread::Builder::new().name("usage".into()).spawn(watch).map(drop)
}
