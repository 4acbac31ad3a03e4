//! What a request costs the host: in its ioctls, and in the backend around them.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ringfence_backend::host_iommu::{Access, HostIommu, HostLimits};
use ringfence_backend::iommu::{Endpoint, wire};
use ringfence_backend::vfio::{self, Backend, OpenGroup};
use ringfence_lab::{PAGE, host};
use ringfence_rig::driver::{Driver, RAM, op};
use vm_memory::{Bytes, GuestAddress, VolatileSlice};

use super::record::RequestCost;
use crate::statistics::Estimate;

pub const LIVE: [u64; 2] = [6_000, 60_000];
pub const BATCHES: [u64; 2] = [1, 250];
const TRIALS: usize = 101;
/// Live mappings leave every other run of this many pages free, for the measured ones.
const RUN: u64 = 250;

struct Timed(Box<dyn HostIommu>, Arc<AtomicU64>);

impl Timed {
    fn time<T>(&mut self, ioctl: impl FnOnce(&mut dyn HostIommu) -> T) -> T {
        let (start, result) = (Instant::now(), ioctl(&mut *self.0));
        self.1.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        result
    }
}

impl HostIommu for Timed {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn limits(&self) -> &HostLimits {
        self.0.limits()
    }

    fn map(&mut self, address: u64, memory: VolatileSlice, access: Access) -> io::Result<()> {
        self.time(|host| host.map(address, memory, access))
    }

    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64> {
        self.time(|host| host.unmap(address, size))
    }

    fn clear(&mut self) -> io::Result<()> {
        self.0.clear()
    }
}

/// The microseconds of the whole exit, and of its ioctls. The clock's own cost falls to both.
fn request(driver: &Driver, ioctl_ns: &AtomicU64, kind: u8, first: u64, pages: u64) -> [f64; 2] {
    let ops = (first..first + pages).map(|page| op(kind, page * PAGE, 1, page * PAGE % RAM));
    let whole = driver.time_batch(0, &Vec::from_iter(ops)).as_nanos() as u64;
    [whole, ioctl_ns.swap(0, Ordering::Relaxed)].map(|ns| ns as f64 / 1000.0)
}

pub fn measure(device: &str) -> Vec<RequestCost> {
    let allowed = vfio::Allowed { unresettable: true, ats: true, mmio_stale_data: true };
    let opened = vfio::open(&[Path::new(&host::sysfs(device))], Backend::Auto, allowed);
    let OpenGroup { iommu, mut devices } =
        opened.unwrap_or_else(|error| panic!("{error}")).remove(0);
    let ioctl_ns = Arc::new(AtomicU64::new(0));
    let driver = Driver::without_endpoints("single-use");
    let endpoint = Endpoint::new(0, device.into(), devices.remove(0));
    driver.iommu.add_group(Box::new(Timed(iommu, ioctl_ns.clone())), vec![endpoint]).unwrap();
    driver.ram.write_slice(&vec![0; RAM as usize], GuestAddress(0)).unwrap();
    driver.start(true);
    assert_eq!([driver.hello(!0, 0), driver.attach(0, 0)], [wire::S_OK; 2]);
    let request = |kind, first, pages| request(&driver, &ioctl_ns, kind, first, pages);

    let (mut costs, mut runs) = (Vec::new(), 0);
    for live in LIVE {
        for run in std::mem::replace(&mut runs, live / RUN)..runs {
            request(wire::OP_MAP, 2 * run * RUN, RUN);
        }
        for batch in BATCHES {
            let trial = |_| {
                let first = (2 * fastrand::u64(..runs) + 1) * RUN;
                [wire::OP_MAP, wire::OP_UNMAP].map(|kind| request(kind, first, batch))
            };
            let trials: Vec<_> = (0..TRIALS).map(trial).collect();
            let median = |of: &dyn Fn(&[[f64; 2]; 2]) -> f64| {
                Estimate::of(trials.iter().map(of)).unwrap().median / batch as f64
            };
            costs.push(RequestCost {
                live,
                batch,
                map_ioctl_us: median(&|[map, _]| map[1]),
                unmap_ioctl_us: median(&|[_, unmap]| unmap[1]),
                backend_us: median(&|both| both.iter().map(|[whole, ioctl]| whole - ioctl).sum()),
            });
        }
    }
    costs
}
