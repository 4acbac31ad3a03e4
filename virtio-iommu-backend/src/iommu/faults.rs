//! DMA that the host IOMMU has blocked. Only the host's kernel log says so, and the caller reads it.

use parking_lot::MutexGuard;
use ringfence_policies::OnFault;
use zerocopy::IntoBytes;

use super::events::Event;
use super::service::Service;
use super::status::{Direction, Fault};
use super::{Iommu, wire};
use crate::guest_warn;

impl Iommu {
    /// Until it is `true`, the number of faults is unknown.
    pub fn set_hears_faults(&self, hears: bool) {
        self.service.lock().hears_faults = hears;
    }

    /// Has the frontend restart the drivers of queues that were just stopped.
    pub(super) fn report_stopped(&self, mut service: MutexGuard<Service>) {
        let endpoints = service.domains.take_stopped();
        drop(service);
        for endpoint in endpoints {
            let report =
                wire::Fault { flags: wire::FAULT_F_STOPPED, endpoint, ..Default::default() };
            self.tell_guest(report.as_bytes());
        }
    }

    /// Returns what the policy asks for, if the device is this tenant's. Stopping is the caller's job.
    pub fn report_fault(&self, fault: Fault) -> Option<OnFault> {
        let mut service = self.service.lock();
        let (action, in_guest_terms) =
            (service.policy.settings.on_fault, !service.policy.definition.checks_descriptors);
        let endpoint = service.domains.count_fault(&fault.device, action != OnFault::Log)?;
        guest_warn!("the IOMMU blocked {fault}");
        let access = match fault.direction {
            Direction::Read => wire::FAULT_F_READ,
            Direction::Write => wire::FAULT_F_WRITE,
        };
        let report = wire::Fault {
            reason: wire::FAULT_R_MAPPING,
            flags: access | if in_guest_terms { wire::FAULT_F_ADDRESS } else { 0 },
            endpoint,
            address: if in_guest_terms { fault.address } else { 0 },
            ..Default::default()
        };
        let (events, device) = (&mut service.domains.ledger.events, fault.device.clone());
        events.push(Event::Fault(fault));
        if action == OnFault::Quarantine {
            events.push(Event::Quarantine { device });
        }
        drop(service);
        self.tell_guest(report.as_bytes());
        Some(action)
    }
}
