//! What the IOMMU does for a guest that moves to another process.

use super::{Iommu, Refusal, spare};
use crate::ram::{self, GuestRam};
use crate::written::{self, Log, PageSet};

impl Iommu {
    /// Starts to note the pages that KVM's log would miss.
    pub fn log_writes(&self) -> Log {
        let log = Log::start(ram::end(&self.ram()));
        self.take_written(&log);
        log
    }

    /// The pages that ringfence has written since the last call, and those that a device could write at
    /// any time since then.
    pub fn take_written(&self, log: &Log) -> PageSet {
        let service = self.service.lock();
        let pages = log.take();
        for range in service.enforcement.domains.reachable() {
            written::note(range.start, range.end - range.start);
        }
        pages
    }

    /// Fails unless the tenant can get so much more memory. `purpose` starts a sentence, as in "to copy RAM".
    pub fn check_spare(&self, bytes: u64, purpose: &str) -> Result<(), String> {
        let gauge = self.service.lock().enforcement.domains.host.ledger.spare_memory.clone();
        gauge.map_or(Ok(()), |gauge| spare::check_for(&gauge, bytes, purpose))
    }

    /// Unmaps everything, so that another process can have the devices.
    pub fn vacate(&self) -> Result<(), Refusal> {
        self.set_ram(GuestRam::default())
    }

    /// Call it when that process has failed, and has ended.
    pub fn take_back(&self, ram: &GuestRam) -> Result<(), Refusal> {
        self.change(|service| {
            let host = &mut service.enforcement.domains.host;
            host.groups
                .iter_mut()
                .try_for_each(|it| it.container.clear_of_strangers(&mut host.ledger))
        })?;
        self.set_ram(ram.clone())
    }
}
