//! What an engine and the control plane do with the IOMMU.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringfence_policies::{FitError, OnFault, Policy};

use super::events::Record;
use super::service::report;
use super::status::{self, DeviceStatus, Protection};
use super::{Endpoint, Figures, Iommu, Refusal};
use crate::host_iommu::HostIommu;
use crate::ram::{self, GuestRam};

/// The lock is fair, so only a single request that pins or unpins much can take longer.
const STATUS_PATIENCE: Duration = Duration::from_millis(200);
const GLANCE: Duration = Duration::from_millis(5);
/// The host's huge page.
const FRAME: u64 = 2 << 20;

/// These methods wait for the request that is being served.
impl Iommu {
    /// Adds one host address space and the devices in it.
    pub fn add_group(
        &self,
        host: Box<dyn HostIommu>,
        endpoints: Vec<Endpoint>,
    ) -> Result<(), Refusal> {
        self.change(|service| {
            service.enforcement.session.waiting_since = Instant::now();
            for policy in service.policies() {
                endpoints.iter().try_for_each(|it| it.trapping_for(policy).map(drop))?;
            }
            let ids: Vec<_> = endpoints.iter().map(|endpoint| endpoint.id).collect();
            service.enforcement.domains.add_group(host, endpoints)?;
            let result = service.enforcement.retrap();
            for id in ids.into_iter().filter(|_| result.is_err()) {
                // The first error is the one to report.
                let _ = service.enforcement.domains.remove_endpoint(id);
            }
            result
        })
    }

    /// Stops the device, and removes everything that only it could reach.
    pub fn remove_endpoint(&self, id: u32) -> Result<(), Refusal> {
        self.change(|service| service.enforcement.domains.remove_endpoint(id))
    }

    /// Notes where a VMM that chooses a device's address in the guest itself has put it.
    pub fn place(&self, id: u32, guest_address: u32) {
        self.change(|service| service.enforcement.domains.host.groups.place(id, guest_address));
    }

    /// Whether the policy can serve this much RAM with the groups that were added.
    pub fn check_fit(&self, ram: u64, ram_end: u64) -> Result<(), FitError> {
        let service = self.service.lock();
        service.enforcement.policy.check_fit(&service.enforcement.resources(), ram, ram_end)
    }

    /// The devices as status would describe them under this policy, but without their faults.
    pub fn devices_under(&self, policy: &Policy) -> Vec<DeviceStatus> {
        report::devices(&self.service.lock().enforcement.domains, Some(policy))
    }

    pub fn set_ram(&self, ram: GuestRam) -> Result<(), Refusal> {
        self.change(|service| {
            let result = service.enforcement.domains.set_ram(Arc::new(ram));
            service.enforcement.session.tell_of_memory();
            result
        })
    }
}

/// These methods do not wait for a request.
impl Iommu {
    /// The requested policy.
    pub fn policy(&self) -> Policy {
        self.board.snapshot().policy.clone()
    }

    pub fn on_fault(&self) -> OnFault {
        self.board.limits.on_fault_under(&self.board.snapshot().policy)
    }

    /// Whether the guest had a frontend at the last status or upkeep.
    pub fn has_frontend(&self) -> bool {
        self.board.snapshot().status.guest.is_some()
    }

    /// The devices' addresses on the host.
    pub fn device_names(&self) -> Vec<String> {
        self.board.snapshot().status.devices.iter().map(|it| it.host_address.clone()).collect()
    }

    pub fn ram(&self) -> Arc<GuestRam> {
        self.board.snapshot().ram.clone()
    }

    pub fn ram_bytes(&self) -> u64 {
        ram::size(&self.ram())
    }

    /// The later events that are still kept.
    pub fn events_after(&self, sequence: u64) -> Vec<Record> {
        self.board.events.after(sequence)
    }

    /// Call it each second. Returns what to tell the operator, if the guest's driver is overdue or
    /// cannot work.
    pub fn upkeep(&self) -> Option<&'static str> {
        self.tell_of_stopped_queues();
        // If the service is busy, a driver is there.
        let service = self.service.try_lock_for(GLANCE)?;
        service.publish();
        service.enforcement.advice()
    }

    /// The counts from launch until at least the last upkeep.
    pub fn totals(&self) -> Figures {
        let Protection { host, guest, .. } = &self.board.snapshot().status;
        Figures::totals(host, guest.as_ref())
    }

    pub fn status(&self) -> Protection {
        let was_busy = self.board.was_busy.load(Relaxed);
        let service = self.service.try_lock_for(if was_busy { GLANCE } else { STATUS_PATIENCE });
        self.board.was_busy.store(service.is_none(), Relaxed);
        let Some(service) = service else {
            let reachable_bytes = self.ram_bytes();
            let pinned_frames = reachable_bytes.div_ceil(FRAME);
            return Protection {
                busy: true,
                reachable_bytes,
                pinned_frames,
                ..self.board.status()
            };
        };
        service.publish();
        let (status, mut reachable) =
            (self.board.status(), service.enforcement.domains.reachable());
        drop(service);
        reachable.sort_unstable_by_key(|range| range.start);
        let [reachable_bytes, pinned_frames] =
            [1, FRAME].map(|unit| status::distinct_units(&reachable, unit));
        Protection { reachable_bytes, pinned_frames, ..status }
    }
}
