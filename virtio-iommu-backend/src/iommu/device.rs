//! The virtio side: features, configuration, and the queues' life.

use std::io;
use std::mem::offset_of;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use zerocopy::IntoBytes;

use super::board::Board;
use super::poller::Poller;
use super::queue::RequestQueue;
use super::rings::Flaw;
use super::service::{IommuConfig, Service};
use super::{Crash, CrashWatcher, probe, request, wire};
use crate::guest_warn;
use crate::ram::GuestRam;
use crate::virtio::{ActiveQueue, F_VERSION_1, Interrupt, VirtioDevice};

const EVENT_QUEUE: u16 = 1;
const QUEUE_SIZE: u16 = 256;
/// A lane carries one request at a time.
const LANE_QUEUE_SIZE: u16 = 16;
const MAX_LANES: u16 = 256;

/// Why a queue is served.
#[derive(Clone, Copy)]
pub(super) enum Occasion {
    /// One kick can stand for several lanes, and counts as an exit only for the first.
    Kick {
        is_an_exit: bool,
    },
    Poll {
        wants_kicks: bool,
    },
}

pub struct Iommu {
    extension: wire::ExtensionConfig,
    /// A queue's lock is taken before that of `service`.
    queues: Vec<Mutex<Option<RequestQueue>>>,
    pub(super) service: Mutex<Service>,
    pub(super) board: Arc<Board>,
    pub(super) poller: Poller,
    crash_watcher: Option<CrashWatcher>,
}

impl Iommu {
    /// The IOMMU has no RAM and no endpoints yet.
    pub fn new(config: IommuConfig) -> Self {
        let lanes = config.vcpus.clamp(1, MAX_LANES);
        let flags = if config.stock_driver.is_some() { wire::CONFIG_F_VIOT } else { 0 };
        let (crash_watcher, service) = (config.crash_watcher.clone(), Service::new(config));
        Self {
            extension: wire::ExtensionConfig {
                magic: wire::MAGIC,
                version: wire::VERSION,
                lanes,
                flags,
                ..Default::default()
            },
            queues: (0..wire::FIRST_LANE_QUEUE + lanes).map(|_| Mutex::new(None)).collect(),
            board: service.board.clone(),
            service: Mutex::new(service),
            poller: Poller::default(),
            crash_watcher,
        }
    }

    /// Makes a change that status has to show at once.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Service) -> T) -> T {
        let mut service = self.service.lock();
        let value = change(&mut service);
        service.publish();
        value
    }

    /// Puts an event on the event queue. Returns false if the guest has no free buffer there.
    pub(super) fn tell_guest(&self, event: &[u8]) -> bool {
        let mut slot = self.queues[usize::from(EVENT_QUEUE)].lock();
        let Some(queue) = slot.as_mut() else { return false };
        queue.deliver(event, &self.board.snapshot().ram).unwrap_or_else(|error| {
            guest_warn!("the guest's event queue is broken: {error}");
            true
        })
    }

    pub fn lanes(&self) -> u16 {
        self.extension.lanes
    }

    /// Takes a kick of the kicker's queue `first`, where that has so many queues.
    pub fn kick_lanes(&self, first: u16, kicker_queues: u16) {
        let lanes = (first..self.lanes()).step_by(kicker_queues.into());
        for lane in lanes {
            let kick = Occasion::Kick { is_an_exit: lane == first };
            self.serve_queue(wire::FIRST_LANE_QUEUE + lane, kick);
        }
    }

    /// The indexes of the request queues.
    pub(super) fn request_queues(&self) -> impl Iterator<Item = u16> + use<> {
        (0..self.queues.len() as u16).filter(|index| *index != EVENT_QUEUE)
    }

    #[inline(always)]
    pub(super) fn has_request(&self, index: u16, ram: &GuestRam) -> bool {
        let slot = self.queues[usize::from(index)].lock();
        slot.as_ref().is_some_and(|queue| queue.rings.waiting(ram).is_ok_and(|count| count > 0))
    }

    /// Serves the requests that are there now, so a guest cannot hold the thread: what it adds has its
    /// own kick. Returns whether there were any, and the queue works.
    pub(super) fn serve_queue(&self, index: u16, occasion: Occasion) -> bool {
        let slot = self.queues.get(usize::from(index)).filter(|_| index != EVENT_QUEUE);
        let Some(mut slot) = slot.map(Mutex::lock) else { return false };
        let Some(queue) = slot.as_mut() else { return false };
        let mut service = self.service.lock();
        let mut serve = || {
            match occasion {
                Occasion::Kick { is_an_exit } => {
                    service.enforcement.domains.host.ledger.counters.exits += u64::from(is_an_exit)
                }
                Occasion::Poll { wants_kicks } => {
                    queue.ask_for_kicks(wants_kicks, service.ram())?
                }
            }
            let waiting = queue.rings.waiting(service.ram())?;
            for turn in 0..waiting {
                if turn > 0 {
                    // Status gets its turn.
                    MutexGuard::bump(&mut service);
                }
                queue.answer(&mut service)?;
            }
            Ok(waiting > 0)
        };
        let served: Result<_, Flaw> = serve();
        match served {
            Ok(false) => return false,
            Ok(true) => queue.signal(service.ram()),
            Err(flaw) => guest_warn!("the guest's request queue {index} is broken: {flaw}"),
        }
        drop(slot);
        let polls = service.enforcement.policy.settings.poll.is_some();
        self.report_stopped(service);
        if polls && served.is_ok() && matches!(occasion, Occasion::Kick { .. }) {
            self.poller.wake();
        }
        served.is_ok()
    }
}

impl VirtioDevice for Iommu {
    fn device_id(&self) -> u16 {
        virtio_bindings::virtio_ids::VIRTIO_ID_IOMMU as u16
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
        let bypass = self.policy().maps_all_ram().then_some(wire::F_BYPASS_CONFIG);
        always.into_iter().chain(bypass).fold(F_VERSION_1, |features, bit| features | 1 << bit)
    }

    fn queue_sizes(&self) -> Vec<u16> {
        let size =
            |queue| if queue < wire::FIRST_LANE_QUEUE { QUEUE_SIZE } else { LANE_QUEUE_SIZE };
        (0..self.queues.len() as u16).map(size).collect()
    }

    fn config(&self) -> Vec<u8> {
        let service = self.service.lock();
        let (start, end) = service.enforcement.domains.host.groups.input_range().into_inner();
        let standard = wire::Config {
            page_size_mask: service.enforcement.domains.host.groups.page_sizes(),
            input_range: wire::Range64 { start, end },
            domain_range: wire::Range32 { start: 0, end: u32::MAX },
            probe_size: probe::SIZE as u32,
            bypass: service.enforcement.domains.rules.bypass.into(),
            reserved: [0; 3],
        };
        let mut bytes = standard.as_bytes().to_vec();
        bytes.resize(wire::CONFIG_OFFSET, 0);
        let (offered, wants_park) = (service.switches.offered(), service.park.is_wanted.into());
        bytes.extend(wire::ExtensionConfig { offered, wants_park, ..self.extension }.as_bytes());
        bytes
    }

    fn write_config(&self, offset: u64, data: &[u8]) {
        const BYPASS: usize = offset_of!(wire::Config, bypass);
        const CRASH: usize = wire::CONFIG_OFFSET + offset_of!(wire::ExtensionConfig, crash);
        const PARK: usize = wire::CONFIG_OFFSET + offset_of!(wire::ExtensionConfig, park_state);
        const CULPRIT: usize =
            wire::CONFIG_OFFSET + offset_of!(wire::ExtensionConfig, park_culprit);
        match (offset as usize, data, &self.crash_watcher) {
            (BYPASS, &[value], _) => {
                self.change(|service| service.enforcement.write_bypass(value & 1 == 1))
            }
            (PARK, &[state], _) => self.service.lock().park.note(state),
            (CULPRIT, &[endpoint], _) => self.service.lock().park.culprit = endpoint,
            (CRASH, &[bits], Some(watcher)) => watcher(Crash::of(bits)),
            _ => {}
        }
    }

    fn activate(&self, features: u64, queues: Vec<Option<ActiveQueue>>) -> io::Result<()> {
        self.change(|service| service.enforcement.start(features));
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
        self.service.lock().enforcement.session.config_interrupt = Some(interrupt);
    }

    fn notify(&self, index: u16) {
        self.serve_queue(index, Occasion::Kick { is_an_exit: true });
    }

    fn reset(&self) {
        self.queues.iter().for_each(|slot| *slot.lock() = None);
        self.board.untold.lock().clear();
        self.change(|service| service.reset(false));
    }

    fn power_on(&self) {
        self.change(|service| service.reset(true));
    }
}
