//! The virtio side: features, configuration, and the queues' life.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use ringfence_policies::{FitError, Invalidation, Policy};
use zerocopy::IntoBytes;

use super::events::{Event, Record};
use super::poller::Poller;
use super::queue::RequestQueue;
use super::service::Service;
use super::status::{self, Protection};
use super::{Endpoint, Refusal, probe, request, wire};
use crate::guest_warn;
use crate::host_iommu::HostIommu;
use crate::ram::GuestRam;
use crate::virtio::{ActiveQueue, F_VERSION_1, Interrupt, VirtioDevice};

const EVENT_QUEUE: u16 = 1;
const QUEUE_SIZE: u16 = 256;
/// A lane carries one request at a time.
const LANE_QUEUE_SIZE: u16 = 16;
const MAX_LANES: u16 = 256;

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct IommuConfig {
    pub policy: Policy,
    /// The frontend gets a request queue for each.
    pub vcpus: u16,
    /// When a stock driver unmaps. `None` if the guest's firmware has no VIOT, without which such
    /// a driver finds no endpoint.
    pub stock_driver: Option<Invalidation>,
    /// Bytes that the process may pin, if there is a limit.
    pub memlock: Option<u64>,
}

pub struct Iommu {
    extension: wire::ExtensionConfig,
    /// Each is taken before `service`.
    queues: Vec<Mutex<Option<RequestQueue>>>,
    pub(super) service: Mutex<Service>,
    pub(super) poller: Poller,
}

impl Iommu {
    /// It has no RAM and no endpoints yet.
    pub fn new(config: IommuConfig) -> Self {
        let lanes = config.vcpus.clamp(1, MAX_LANES);
        Self {
            extension: wire::ExtensionConfig {
                magic: wire::MAGIC,
                version: wire::VERSION,
                lanes,
                flags: if config.stock_driver.is_some() { wire::CONFIG_F_VIOT } else { 0 },
                offered: 0,
            },
            queues: (0..wire::FIRST_LANE_QUEUE + lanes).map(|_| Mutex::new(None)).collect(),
            service: Mutex::new(Service::new(config)),
            poller: Poller::default(),
        }
    }

    /// The requested one.
    pub fn policy(&self) -> Policy {
        self.service.lock().policy.clone()
    }

    /// Adds one host address space and the devices in it.
    pub fn add_group(
        &self,
        host: Box<dyn HostIommu>,
        endpoints: Vec<Endpoint>,
    ) -> Result<(), Refusal> {
        let mut service = self.service.lock();
        service.waiting_since = Instant::now();
        for policy in service.switches.target().into_iter().chain([&service.policy]) {
            endpoints.iter().try_for_each(|endpoint| endpoint.trapping_for(policy).map(drop))?;
        }
        let ids: Vec<_> = endpoints.iter().map(|endpoint| endpoint.id).collect();
        service.domains.add_group(host, endpoints)?;
        service
            .retrap()
            .inspect_err(|_| ids.iter().for_each(|id| _ = service.domains.remove_endpoint(*id)))
    }

    /// Stops the device, and removes everything that only it could reach.
    pub fn remove_endpoint(&self, id: u32) -> Result<(), Refusal> {
        self.service.lock().domains.remove_endpoint(id)
    }

    /// Whether the policy can serve this much RAM with the groups that were added.
    pub fn check_fit(&self, ram: u64, ram_end: u64) -> Result<(), FitError> {
        let service = self.service.lock();
        service.policy.check_fit(&service.resources(), ram, ram_end)
    }

    pub fn set_ram(&self, ram: GuestRam) -> Result<(), Refusal> {
        self.service.lock().domains.set_ram(Arc::new(ram))
    }

    /// What to tell the operator, if devices have waited too long for the guest's driver.
    pub fn driver_overdue(&self) -> Option<&'static str> {
        // If it is busy, a driver is there.
        self.service.try_lock()?.driver_overdue()
    }

    /// For what happens to the tenant outside its IOMMU.
    pub fn record(&self, event: Event) {
        self.service.lock().domains.ledger.events.push(event);
    }

    /// Those that are still kept.
    pub fn events_after(&self, sequence: u64) -> Vec<Record> {
        self.service.lock().domains.ledger.events.after(sequence)
    }

    /// Of both kinds, since launch.
    pub fn exits(&self) -> u64 {
        let counters = &self.service.lock().domains.ledger.counters;
        counters.exits + counters.register_exits
    }

    /// On its event queue. Without a free buffer there, the guest does not hear of it.
    pub(super) fn tell_guest(&self, event: &[u8]) {
        let mut slot = self.queues[usize::from(EVENT_QUEUE)].lock();
        let ram = self.service.lock().domains.ram().clone();
        if let Some(Err(error)) = slot.as_mut().map(|queue| queue.deliver(event, &ram)) {
            guest_warn!("the guest's event queue is broken: {error}");
        }
    }

    pub(super) fn queue_count(&self) -> u16 {
        self.queues.len() as u16
    }

    /// Returns whether it had requests. `kicks` first changes whether the guest is to kick it.
    pub(super) fn serve_queue(&self, index: u16, ram: &GuestRam, kicks: Option<bool>) -> bool {
        let slot = self.queues.get(usize::from(index)).filter(|_| index != EVENT_QUEUE);
        let Some(mut slot) = slot.map(Mutex::lock) else { return false };
        let Some(queue) = slot.as_mut() else { return false };

        let asked = kicks.map_or(Ok(()), |wanted| queue.ask_for_kicks(wanted, ram));
        let served = asked.and_then(|()| queue.drain(ram, &self.service));
        match &served {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => guest_warn!("the guest's request queue {index} is broken: {error}"),
        }
        queue.active.interrupt.signal();
        drop(slot);
        self.report_stopped(self.service.lock());
        served.is_ok()
    }

    pub fn status(&self) -> Protection {
        let service = self.service.lock();
        let (status, reachable) = (service.status(), service.domains.reachable());
        drop(service);
        Protection { reachable_bytes: status::distinct_bytes(reachable), ..status }
    }
}

impl VirtioDevice for Iommu {
    fn device_id(&self) -> u16 {
        23
    }

    fn class(&self) -> u32 {
        // Other system peripheral.
        0x08_80_00
    }

    fn features(&self) -> u64 {
        let always = [
            wire::F_INPUT_RANGE,
            wire::F_DOMAIN_RANGE,
            wire::F_MAP_UNMAP,
            wire::F_PROBE,
            wire::F_EXTENSION,
        ];
        let bypass =
            self.service.lock().policy.definition.maps_all_ram.then_some(wire::F_BYPASS_CONFIG);
        always.into_iter().chain(bypass).fold(F_VERSION_1, |features, bit| features | 1 << bit)
    }

    fn queue_sizes(&self) -> Vec<u16> {
        let size =
            |queue| if queue < wire::FIRST_LANE_QUEUE { QUEUE_SIZE } else { LANE_QUEUE_SIZE };
        (0..self.queue_count()).map(size).collect()
    }

    fn config(&self) -> Vec<u8> {
        let service = self.service.lock();
        let (start, end) = service.domains.input_range().into_inner();
        let standard = wire::Config {
            page_size_mask: service.domains.page_sizes(),
            input_range: wire::Range64 { start, end },
            domain_range: wire::Range32 { start: 0, end: u32::MAX },
            probe_size: probe::SIZE as u32,
            bypass: service.domains.bypass().into(),
            reserved: [0; 3],
        };
        let mut bytes = standard.as_bytes().to_vec();
        bytes.resize(wire::CONFIG_OFFSET, 0);
        let offered = service.switches.offered();
        bytes.extend(wire::ExtensionConfig { offered, ..self.extension }.as_bytes());
        bytes
    }

    fn write_config(&self, offset: u64, data: &[u8]) {
        if let (true, &[value]) =
            (offset == std::mem::offset_of!(wire::Config, bypass) as u64, data)
        {
            self.service.lock().write_bypass(value & 1 == 1);
        }
    }

    fn activate(&self, features: u64, queues: Vec<Option<ActiveQueue>>) -> io::Result<()> {
        self.service.lock().start(features);
        let usable = match request::has(features, wire::F_EXTENSION) {
            true => self.queues.len(),
            false => wire::FIRST_LANE_QUEUE.into(),
        };
        for (slot, queue) in self.queues.iter().zip(queues).take(usable) {
            *slot.lock() = queue.map(RequestQueue::new);
        }
        Ok(())
    }

    fn set_config_interrupt(&self, interrupt: Interrupt) {
        self.service.lock().config_interrupt = Some(interrupt);
    }

    fn notify(&self, index: u16) {
        let mut service = self.service.lock();
        service.domains.ledger.counters.exits += u64::from(index != EVENT_QUEUE);
        let (ram, polls) = (service.domains.ram().clone(), service.policy.settings.poll.is_some());
        drop(service);
        if self.serve_queue(index, &ram, None) && polls {
            self.poller.wake();
        }
    }

    fn reset(&self) {
        self.queues.iter().for_each(|slot| *slot.lock() = None);
        self.service.lock().reset(false);
    }

    fn power_on(&self) {
        self.service.lock().reset(true);
    }
}
