//! A tenant's policy, and what its guest's driver makes of it. One lock covers all of this.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfence_policies::{Guest, HostResources, InForce, Invalidation, Limits, Policy};

use super::balloon::Balloon;
use super::board::Board;
use super::counters::SharedCounters;
use super::domains::Domains;
use super::events::{Event, Events};
use super::groups::Mode;
use super::request::{Follows, has};
use super::switch::Switches;
use super::{BalloonConfig, CrashWatcher, Figures, Refusal, SpareMemory, wire};
use crate::guest_warn;
use crate::ram;
use crate::virtio::Interrupt;

mod answers;
mod report;

const DRIVER_PATIENCE: Duration = Duration::from_secs(30);
const DRIVER_OVERDUE: &str = "the guest has no frontend after 30 s; `ringfence logs` shows how far it has booted, and if it runs, load ringfence.ko in it";
pub const ASLEEP: &str = "the guest is asleep";
/// These leave a process to give its device physical addresses.
const UIO_DRIVERS: [&str; 2] = ["uio_pci_generic", "igb_uio"];
const UIO: &str = "a device on uio_pci_generic or igb_uio is given physical addresses, which the frontend does not map; bind it to vfio-pci in the guest, or launch with direct-map and the device's iommu=off";
const PASSTHROUGH: &str = "the guest's virtio_iommu asks for passthrough, which only direct-map allows; boot it with iommu.passthrough=0, and without iommu=pt";

#[derive(Clone, Default)]
pub struct IommuConfig {
    pub policy: Policy,
    pub limits: Limits,
    /// The frontend gets a request queue for each.
    pub vcpus: u16,
    /// When a stock driver unmaps. `None` if the guest's firmware has no VIOT, without which such
    /// a driver finds no endpoint.
    pub stock_driver: Option<Invalidation>,
    /// Bytes that the process may pin, if there is a limit.
    pub memlock: Option<u64>,
    /// The tenant's, which may outlast this IOMMU.
    pub events: Events,
    pub crash_watcher: Option<CrashWatcher>,
    pub balloon: Option<BalloonConfig>,
    /// The most RAM that may be added while the guest runs.
    pub hotplug_bytes: u64,
    /// Without it, all RAM is pinned unchecked.
    pub spare_memory: Option<SpareMemory>,
}

pub struct Service {
    pub domains: Domains,
    pub board: Arc<Board>,
    /// The requested one. During a switch, the one whose requests are taken.
    pub policy: Policy,
    memlock: Option<u64>,
    stock_driver: Option<Invalidation>,
    pub guest: Guest,
    /// `None` if the guest's frontend does not follow offers of another policy.
    pub follows: Option<Follows>,
    /// At the frontend's HELLO.
    ram_end: u64,
    hotplug_bytes: u64,
    pub balloon: Balloon,
    /// From the frontend's SLEEP until a driver starts, or the machine is reset.
    has_gone_to_sleep: bool,
    /// Whether a stock driver's last map was refused as an attempt at that.
    wants_passthrough: bool,
    pub switches: Switches,
    pub config_interrupt: Option<Interrupt>,
    /// When the guest last got a reason to start a driver.
    pub waiting_since: Instant,
    features: u64,
    counters: SharedCounters,
    /// What the log and the events last said is in force.
    announced: Option<Policy>,
    /// The totals at the last switch, or reset.
    pub at_switch: Figures,
}

impl Service {
    pub fn new(config: IommuConfig) -> Self {
        let IommuConfig { policy, limits, memlock, stock_driver, vcpus, events, .. } = config;
        let mut domains = Domains::default();
        (domains.ledger.vcpus, domains.ledger.events) = (vcpus.into(), events);
        domains.ledger.spare_memory = config.spare_memory;
        let mut service = Self {
            board: Arc::new(Board::new(limits, domains.ledger.events.clone())),
            domains,
            policy,
            memlock,
            stock_driver,
            guest: Guest::NoDriver,
            follows: None,
            ram_end: 0,
            hotplug_bytes: config.hotplug_bytes,
            balloon: Balloon { config: config.balloon, ..Balloon::default() },
            has_gone_to_sleep: false,
            wants_passthrough: false,
            switches: Switches::default(),
            config_interrupt: None,
            waiting_since: Instant::now(),
            features: 0,
            counters: SharedCounters::default(),
            announced: None,
            at_switch: Figures::default(),
        };
        // Without a group, it has nothing to fail at.
        let _ = service.domains.set_reach(service.policy.definition.reach, false);
        service.reset(true);
        service.publish();
        service
    }

    pub fn resources(&self) -> HostResources {
        self.domains.groups.resources(self.memlock, self.board.limits.max_pinned)
    }

    /// What the guest would get of this policy.
    pub fn would_get(&self, policy: &Policy) -> InForce {
        policy.in_force_for(self.guest, &self.board.limits)
    }

    pub fn in_force(&self) -> InForce {
        // Whatever driver the guest has, it may leave a device untranslated.
        let is_untranslated = self.domains.groups.iter().any(|it| it.mode() == Mode::AllRam);
        if self.policy.maps_all_ram() && is_untranslated {
            InForce::as_requested(&self.policy)
        } else if self.is_asleep() {
            InForce { policy: None, reason: Some(ASLEEP) }
        } else {
            self.would_get(&self.policy)
        }
    }

    pub fn is_asleep(&self) -> bool {
        self.has_gone_to_sleep && self.guest == Guest::NoDriver
    }

    /// What the operator has to mend before the guest's devices can work.
    pub fn advice(&self) -> Option<&'static str> {
        let mut drivers = self.domains.groups.members().filter_map(|it| it.driver.as_ref());
        let has_uio = drivers.any(|driver| UIO_DRIVERS.contains(&&*driver.name));
        let mistake = self.wants_passthrough.then_some(PASSTHROUGH).or(has_uio.then_some(UIO));
        mistake.or(self.driver_overdue())
    }

    fn driver_overdue(&self) -> Option<&'static str> {
        let running = ram::end(self.domains.ram()) > 0 && !self.domains.groups.is_empty();
        let blocked = self.guest == Guest::NoDriver
            && !self.has_gone_to_sleep
            && self.in_force().policy.is_none();
        (running && blocked && self.waiting_since.elapsed() >= DRIVER_PATIENCE)
            .then_some(DRIVER_OVERDUE)
    }

    pub fn start(&mut self, features: u64) {
        self.features = features;
        // A frontend says what it can do in its HELLO. Without a VIOT, no other driver finds a device.
        if let Some(invalidation) = self.stock_driver.filter(|_| !has(features, wire::F_EXTENSION))
        {
            self.meet(Guest::Stock(invalidation));
        }
    }

    /// Call it when the policy or the guest's driver has changed, and before the groups settle.
    pub fn retrap(&mut self) -> Result<(), Refusal> {
        let InForce { policy, reason } = self.in_force();
        let is_barred = matches!(self.guest, Guest::Stock(_)) && policy.is_none();
        self.domains.barred = reason.filter(|_| is_barred);
        let has_frontend = matches!(self.guest, Guest::Frontend { .. });
        self.domains.may_choose =
            has_frontend && self.follows == Some(Follows::Live) && self.policy.chooses_doorbells();
        self.domains.retrap(&self.policy, has_frontend)
    }

    fn meet(&mut self, guest: Guest) {
        (self.guest, self.has_gone_to_sleep) = (guest, false);
        if let Err(refusal) = self.retrap() {
            guest_warn!("maps are not ordered by doorbell: {refusal}");
        }
        self.announce(|policy| Event::DriverStarted { policy });
    }

    fn announce(&mut self, event: fn(Option<String>) -> Event) {
        let InForce { policy, reason } = self.in_force();
        let name = policy.as_ref().map(Policy::to_string);
        if let Some(reason) = reason {
            let instead = name.as_ref().map_or("DMA is blocked".into(), |it| format!("{it} is"));
            guest_warn!("{} is not in force, {instead}: {reason}", self.policy);
        }
        self.domains.ledger.events.push(event(name));
        self.announced = policy;
    }

    /// A stock driver goes between `direct-map` and `single-use` by where it puts its devices.
    fn follow_bypass(&mut self) {
        if matches!(self.guest, Guest::Stock(_)) && self.in_force().policy != self.announced {
            if self.in_force().reason.is_none() {
                guest_warn!("{} is in force", self.policy);
            }
            self.announce(|policy| Event::InForce { policy });
        }
    }

    /// Gives the pages that checked descriptors have named the policy's cap, idle time and limit.
    fn tune_lent_pages(&mut self) {
        let (policy, resources) = (&self.policy, self.resources());
        let limit = policy.pin_limit(&resources).map_or(u64::MAX, |limit| limit.bytes);
        self.domains.keep_lent_pages(
            policy.cache_granules(&resources),
            policy.settings.idle,
            limit,
        );
    }

    /// Takes the policy's limit on pinned memory, unless more than that is pinned.
    pub fn take_pin_limit(&mut self) -> Result<(), Refusal> {
        let limit = self.policy.pin_limit(&self.resources());
        self.domains.ledger.wanted_limit = limit;
        self.domains.ledger.allocator_strays =
            self.policy.settings.allocator == ringfence_policies::Allocator::Kmalloc;
        self.tune_lent_pages();
        self.domains.ledger.check_pinned(0, limit)?;
        self.domains.ledger.pin_limit = limit;
        Ok(())
    }

    /// A driver's choice of bypass outlasts a device reset, but not a machine's.
    pub fn reset(&mut self, power_on: bool) {
        self.abandon_switch();
        if self.guest != Guest::NoDriver {
            self.domains.ledger.events.push(Event::DriverStopped);
        }
        (self.guest, self.features, self.config_interrupt) = (Guest::NoDriver, 0, None);
        self.waiting_since = Instant::now();
        self.counters.clear();
        self.at_switch = self.totals();
        let limit = self.policy.pin_limit(&self.resources());
        (self.domains.ledger.pin_limit, self.domains.ledger.wanted_limit) = (limit, limit);
        (self.ram_end, self.wants_passthrough, self.balloon.word) = (0, false, None);
        self.has_gone_to_sleep &= !power_on;
        let bypass = power_on || self.domains.bypass();
        if let Err(refusal) = self.domains.reset(bypass).and(self.retrap()) {
            guest_warn!("after a reset of the IOMMU, DMA is blocked: {refusal}");
        }
        if power_on {
            self.domains.lift_quarantine();
        }
    }

    pub fn write_bypass(&mut self, bypass: bool) {
        if let Err(refusal) = self.domains.set_bypass(bypass) {
            guest_warn!("cannot change bypass: {refusal}");
        }
        self.follow_bypass();
    }
}
