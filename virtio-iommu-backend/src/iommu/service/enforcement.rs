//! A tenant's policy, and what the guest's driver makes of it.

use std::time::Duration;

use ringfence_policies::{Guest, HostResources, InForce, Invalidation, Limits, Policy};

use super::IommuConfig;
use super::session::Session;
use crate::iommu::domains::{Domains, quarantine, traps};
use crate::iommu::events::Event;
use crate::iommu::request::has;
use crate::iommu::{Figures, Refusal, wire};
use crate::{guest_warn, ram};

const DRIVER_PATIENCE: Duration = Duration::from_secs(30);
const DRIVER_OVERDUE: &str = "the guest has no frontend after 30 s; `ringfence logs` shows how far it has booted, and if it runs, load ringfence.ko in it. A guest that cannot have the frontend, such as Windows, needs the policy direct-map and iommu=off on its devices, which then reach all of its RAM";
const STOCK_IS_BARRED: &str = "the guest uses the stock virtio_iommu driver, which cannot run this policy; load ringfence.ko in it, or set the policy single-use or direct-map";
pub const ASLEEP: &str = "the guest is asleep";
const UIO: &str = "a device on uio_pci_generic or igb_uio is given physical addresses, which the frontend does not map; bind it to vfio-pci in the guest, or launch with direct-map and the device's iommu=off";
const PASSTHROUGH: &str = "the guest's virtio_iommu asks for passthrough, which only direct-map allows; boot it with iommu.passthrough=0, and without iommu=pt";
pub const OUTDATED: &str = "the guest's ringfence.ko speaks version 1 of the protocol, which this host does not; install the current ringfence.ko in the guest";

pub struct Enforcement {
    /// The requested policy. During a switch, it is the one whose requests are taken.
    pub policy: Policy,
    pub limits: Limits,
    pub domains: Domains,
    pub session: Session,
    /// This holds from the frontend's SLEEP until a driver starts or the machine is reset. So it
    /// outlasts the session.
    pub has_gone_to_sleep: bool,
    /// Whether the last frontend was refused for its version. It resets the IOMMU at once, so this
    /// outlasts the session too.
    pub is_outdated: bool,
    /// The totals at the last switch or reset.
    pub at_switch: Figures,
    memlock: Option<u64>,
    stock_driver: Option<Invalidation>,
}

impl Enforcement {
    pub fn new(config: IommuConfig) -> Self {
        let IommuConfig {
            policy, limits, memlock, stock_driver, vcpus, events, spare_memory, ..
        } = config;
        let (mut domains, session, at_switch) = <(Domains, _, _)>::default();
        let ledger = &mut domains.host.ledger;
        (ledger.vcpus, ledger.events, ledger.spare_memory) = (vcpus.into(), events, spare_memory);
        domains.rules.reach = policy.definition.reach;
        let mut enforcement = Self {
            policy,
            limits,
            domains,
            session,
            has_gone_to_sleep: false,
            is_outdated: false,
            at_switch,
            memlock,
            stock_driver,
        };
        enforcement.reset(true);
        enforcement
    }

    pub fn resources(&self) -> HostResources {
        self.domains.host.groups.resources(self.memlock, self.limits.max_pinned)
    }

    /// What the guest would get of this policy.
    pub fn would_get(&self, policy: &Policy) -> InForce {
        policy.in_force_for(self.session.guest, &self.limits)
    }

    pub fn in_force(&self) -> InForce {
        // Whatever driver the guest has, it may leave a device untranslated.
        let is_untranslated = self.domains.host.groups.iter().any(|it| it.mode().reaches_all_ram());
        if self.policy.maps_all_ram() && is_untranslated {
            InForce::as_requested(&self.policy)
        } else if self.is_asleep() {
            InForce { policy: None, reason: Some(ASLEEP) }
        } else {
            self.would_get(&self.policy)
        }
    }

    pub fn is_asleep(&self) -> bool {
        self.has_gone_to_sleep && self.session.guest == Guest::NoDriver
    }

    /// What the operator has to mend before the guest's devices can work.
    pub fn advice(&self) -> Option<&'static str> {
        let mut drivers = self.domains.host.groups.members().filter_map(|it| it.driver.as_ref());
        let has_uio = drivers.any(|driver| driver.is_uio());
        let is_outdated = self.is_outdated && self.session.guest == Guest::NoDriver;
        let mistakes = [
            (is_outdated, OUTDATED),
            (self.session.wants_passthrough, PASSTHROUGH),
            (has_uio, UIO),
            (self.session.has_stock_driver() && self.in_force().policy.is_none(), STOCK_IS_BARRED),
        ];
        mistakes
            .into_iter()
            .find_map(|(holds, advice)| holds.then_some(advice))
            .or(self.driver_overdue())
    }

    fn driver_overdue(&self) -> Option<&'static str> {
        let running = ram::end(&self.domains.host.ram) > 0 && !self.domains.host.groups.is_empty();
        let blocked = self.session.guest == Guest::NoDriver
            && !self.has_gone_to_sleep
            && self.in_force().policy.is_none();
        (running && blocked && self.session.waiting_since.elapsed() >= DRIVER_PATIENCE)
            .then_some(DRIVER_OVERDUE)
    }

    pub fn start(&mut self, features: u64) {
        self.session.features = features;
        // A frontend says what it can do in its HELLO. Without a VIOT, no other driver finds a device.
        if let Some(invalidation) = self.stock_driver.filter(|_| !has(features, wire::F_EXTENSION))
        {
            self.meet(Guest::Stock(invalidation));
        }
    }

    /// Call it when the policy or the guest's driver has changed, and before the groups settle.
    pub fn retrap(&mut self) -> Result<(), Refusal> {
        let InForce { policy, reason } = self.in_force();
        let is_barred = self.session.has_stock_driver() && policy.is_none();
        self.domains.rules.barred = reason.filter(|_| is_barred);
        let has_frontend = self.session.has_frontend();
        self.domains.rules.may_choose =
            has_frontend && self.session.can_switch && self.policy.chooses_doorbells();
        traps::follow(&mut self.domains, &self.policy, has_frontend)
    }

    pub fn meet(&mut self, guest: Guest) {
        (self.session.guest, self.has_gone_to_sleep) = (guest, false);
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
        self.domains.host.ledger.events.push(event(name));
        self.session.announced = policy;
    }

    /// A stock driver goes between `direct-map` and `single-use` by where it puts its devices.
    pub fn follow_bypass(&mut self) {
        if self.session.has_stock_driver() && self.in_force().policy != self.session.announced {
            if self.in_force().reason.is_none() {
                guest_warn!("{} is in force", self.policy);
            }
            self.announce(|policy| Event::InForce { policy });
        }
    }

    /// Gives the pages that checked descriptors have named the policy's cap, idle time and limit.
    pub fn tune_lent_pages(&mut self) {
        let (policy, resources) = (&self.policy, self.resources());
        let limit = policy.pin_limit(&resources).map_or(u64::MAX, |limit| limit.bytes);
        self.domains.host.keep_lent_pages(
            policy.cache_granules(&resources),
            policy.settings.idle,
            limit,
        );
    }

    /// Takes the policy's limit on pinned memory, unless more than that is pinned.
    pub fn take_pin_limit(&mut self) -> Result<(), Refusal> {
        let limit = self.policy.pin_limit(&self.resources());
        self.domains.host.ledger.wanted_limit = limit;
        self.domains.host.ledger.allocator_strays =
            self.policy.settings.allocator == ringfence_policies::Allocator::Kmalloc;
        self.tune_lent_pages();
        self.domains.host.ledger.check_pinned(0, limit)?;
        self.domains.host.ledger.pin_limit = limit;
        Ok(())
    }

    /// A driver's choice of bypass outlasts a device reset, but not a machine's.
    pub fn reset(&mut self, power_on: bool) {
        if std::mem::take(&mut self.session).guest != Guest::NoDriver {
            self.domains.host.ledger.events.push(Event::DriverStopped);
        }
        self.at_switch = self.totals();
        let limit = self.policy.pin_limit(&self.resources());
        (self.domains.host.ledger.pin_limit, self.domains.host.ledger.wanted_limit) =
            (limit, limit);
        self.has_gone_to_sleep &= !power_on;
        self.is_outdated &= !power_on;
        let bypass = power_on || self.domains.rules.bypass;
        if let Err(refusal) = self.domains.reset(bypass).and(self.retrap()) {
            guest_warn!("after a reset of the IOMMU, DMA is blocked: {refusal}");
        }
        if power_on {
            quarantine::lift(&mut self.domains);
        }
    }

    /// Makes this the policy whose requests are taken. A limit below what is pinned now has to wait,
    /// or it would fail maps that the guest needs.
    pub fn adopt(&mut self, policy: Policy) -> Result<(), Refusal> {
        let bypass = self.session.guest == Guest::NoDriver || self.domains.rules.bypass;
        self.policy = policy;
        let _ = self.take_pin_limit();
        self.retrap()?;
        self.domains.set_reach(self.policy.definition.reach, bypass)
    }

    pub fn guest_counters(&self) -> Option<wire::Counters> {
        self.session.counters.sum(&self.domains.host.ram)
    }

    pub fn totals(&self) -> Figures {
        Figures::totals(
            &self.domains.host.ledger.counters,
            self.guest_counters().map(Into::into).as_ref(),
        )
    }

    /// Counts the buffers from an earlier policy that expose more than the present one does.
    pub fn wider_buffers(&self) -> u64 {
        self.domains
            .host
            .groups
            .iter()
            .fold(0, |sum, group| sum.saturating_add(group.holdings.wider))
    }

    pub fn policy_in_force(&self) -> Result<Policy, Refusal> {
        let InForce { policy, reason, .. } = self.in_force();
        policy.ok_or(Refusal::Unsupported(reason.unwrap_or_default()))
    }

    pub fn write_bypass(&mut self, bypass: bool) {
        if let Err(refusal) = self.domains.set_bypass(bypass) {
            guest_warn!("cannot change bypass: {refusal}");
        }
        self.follow_bypass();
    }
}
