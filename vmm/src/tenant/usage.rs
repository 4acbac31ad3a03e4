//! How much of the guest's RAM the host backs, and on which nodes. A thread measures it, because that takes long for a large guest.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use ringfence_backend::backing;
use ringfence_backend::ram::{self, GuestRam};

use super::Tenant;
use super::locality::Locality;
use super::status::HostMemory;
use crate::host::statistics::Statistics;

/// A GiB takes some milliseconds. The thread pauses a second for each, up to this many.
const LONGEST_PAUSE_SECONDS: u64 = 60;

fn measure(ram: &GuestRam, process: &mut Statistics) -> io::Result<HostMemory> {
    let (size, backing) = (ram::size(ram), backing::measure(ram)?);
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
    let locality = Locality::new(tenant.pinning.clone());
    let mut process = Statistics::open("/proc/self/status")?;
    let watch = move || {
        loop {
            let ram = tenant.engine.iommu().ram();
            let size = ram::size(&ram);
            // Until a fleet engine has booted its VM, there is no RAM to look at.
            *tenant.host_memory.lock() = measure(&ram, &mut process).ok().filter(|_| size > 0);
            // Where the vCPUs of somebody else's VMM run is unknown.
            let vcpus = if tenant.engine.controls_guest() { tenant.engine.vcpus() } else { 0 };
            *tenant.numa.lock() = locality.as_ref().and_then(|it| it.measure(&ram, vcpus).ok());
            drop(ram);
            thread::sleep(Duration::from_secs((size >> 30).clamp(1, LONGEST_PAUSE_SECONDS)));
        }
    };
    thread::Builder::new().name("usage".into()).spawn(watch).map(drop)
}
