//! Answers requests, under the tenant's policy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Condvar;
use ringfence_policies::{Guest, HostResources, InForce, Invalidation, PAGE_SIZE, Policy};
use zerocopy::IntoBytes;

use super::counters::SharedCounters;
use super::domains::Domains;
use super::events::Event;
use super::mappings::Mapping;
use super::request::{self, Request, has};
use super::status::{GuestCounters, Protection};
use super::switch::Switches;
use super::{IommuConfig, Refusal, wire};
use crate::guest_warn;
use crate::ram;
use crate::virtio::Interrupt;

const DRIVER_PATIENCE: Duration = Duration::from_secs(30);
const DRIVER_OVERDUE: &str = "the guest has no frontend after 30 s; load ringfence.ko in it, or launch it with --policy direct-map and iommu=off";

pub struct Service {
    pub domains: Domains,
    pub policy: Policy,
    pub memlock: Option<u64>,
    stock_driver: Option<Invalidation>,
    pub guest: Guest,
    /// Whether the guest's frontend follows offers of another policy.
    pub can_switch: bool,
    pub switches: Switches,
    pub switch_ended: Arc<Condvar>,
    pub config_interrupt: Option<Interrupt>,
    pub hears_faults: bool,
    /// When the guest last got a reason to start a driver.
    pub waiting_since: Instant,
    features: u64,
    counters: SharedCounters,
    /// What the log and the events last said is in force.
    announced: Option<Policy>,
}

impl Service {
    pub fn new(IommuConfig { policy, memlock, stock_driver, vcpus }: IommuConfig) -> Self {
        let domains = Domains::default();
        let mut service = Self {
            domains,
            policy,
            memlock,
            stock_driver,
            guest: Guest::NoDriver,
            can_switch: false,
            switches: Switches::default(),
            switch_ended: Arc::default(),
            config_interrupt: None,
            hears_faults: false,
            waiting_since: Instant::now(),
            features: 0,
            counters: SharedCounters::default(),
            announced: None,
        };
        service.domains.ledger.pin_limit = service.policy.pin_limit(&service.resources());
        service.domains.ledger.memlock = memlock;
        service.domains.ledger.vcpus = vcpus.into();
        service.reset(true);
        service
    }

    pub fn resources(&self) -> HostResources {
        self.domains.resources(self.memlock)
    }

    pub fn in_force(&self) -> InForce {
        // Whatever driver the guest has, it may leave a device untranslated.
        match self.policy.definition.maps_all_ram && self.domains.shows_all_ram() {
            true => InForce::as_requested(&self.policy),
            false => self.policy.in_force_for(self.guest),
        }
    }

    pub fn driver_overdue(&self) -> Option<&'static str> {
        let running = ram::end(self.domains.ram()) > 0 && self.domains.has_endpoints();
        let blocked = self.guest == Guest::NoDriver && self.in_force().policy.is_none();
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

    pub fn retrap(&mut self) -> Result<(), Refusal> {
        self.domains.retrap(&self.policy, matches!(self.guest, Guest::Frontend { .. }))
    }

    fn meet(&mut self, guest: Guest) {
        self.guest = guest;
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

    /// A driver's choice of bypass outlasts a device reset, but not a machine's.
    pub fn reset(&mut self, power_on: bool) {
        self.abandon_switch();
        if self.guest != Guest::NoDriver {
            self.domains.ledger.events.push(Event::DriverStopped);
        }
        (self.guest, self.features, self.config_interrupt) = (Guest::NoDriver, 0, None);
        self.waiting_since = Instant::now();
        self.counters.clear();
        let bypass = self.policy.definition.maps_all_ram && (power_on || self.domains.bypass());
        if let Err(refusal) = self.domains.reset(bypass).and(self.retrap()) {
            guest_warn!("after a reset of the IOMMU, DMA is blocked: {refusal}");
        }
        if power_on {
            self.domains.lift_quarantine();
        }
    }

    pub fn write_bypass(&mut self, bypass: bool) {
        if let Err(refusal) = self.domains.set_bypass(bypass && self.policy.definition.maps_all_ram)
        {
            guest_warn!("cannot change bypass: {refusal}");
        }
        self.follow_bypass();
    }

    /// Fills `reply` with at most `room` bytes. It stays empty if the request gets no answer.
    pub fn serve(&mut self, request: &[u8], room: usize, reply: &mut Vec<u8>) {
        reply.clear();
        self.domains.ledger.counters.requests += 1;
        let size = request.first().and_then(|&kind| request::reply_size(kind, self.features));
        let (Some(size), Some(room)) = (size, room.checked_sub(wire::TAIL_SIZE)) else {
            self.domains.ledger.count_refusal(&Refusal::Invalid(
                "a request is unknown, or has no room for a status",
            ));
            return;
        };
        let unmaps = self.domains.ledger.counters.unmaps;
        let result = match room < size {
            true => Err(Refusal::Invalid("a request has too little room for its reply")),
            false => Request::decode(request, self.features).and_then(|it| self.execute(it, reply)),
        };
        let counters = &mut self.domains.ledger.counters;
        counters.count_flush(counters.unmaps - unmaps);
        let status = match result {
            Ok(()) => wire::S_OK,
            // The frontend asks about every PCI device, so this is an answer and no mistake.
            Err(Refusal::NoEndpoint(_)) if request[0] == wire::T_PROBE => wire::S_NOENT,
            // The switch has timed out, which the guest could not know.
            Err(Refusal::NoSwitch) => wire::S_NOENT,
            Err(refusal) => self.domains.ledger.count_refusal(&refusal),
        };
        self.refuse_switch_if_halted();
        reply.resize(size.min(room), 0);
        reply.extend([status, 0, 0, 0]);
    }

    fn execute(&mut self, request: Request, reply: &mut Vec<u8>) -> Result<(), Refusal> {
        if let Request::Map { domain, .. }
        | Request::Unmap { domain, .. }
        | Request::Batch { domain, .. } = request
        {
            self.domains.apply_queued(domain);
        }
        match request {
            Request::Attach { domain, endpoint, bypass } => {
                self.policy_in_force()?;
                // The feature may have been agreed on under an earlier policy.
                if bypass && !self.policy.definition.maps_all_ram {
                    return Err(Refusal::Unsupported("this policy has no bypass domains"));
                }
                self.domains.attach(domain, endpoint, bypass).inspect(|()| self.follow_bypass())
            }
            Request::Detach { domain, endpoint } => {
                self.domains.detach(domain, endpoint).inspect(|()| self.follow_bypass())
            }
            Request::Map { domain, mapping } => self.map(domain, mapping),
            Request::Unmap { domain, first, last } => {
                self.domains.unmap(domain, std::iter::once(Ok((first, last)))).1
            }
            Request::Probe { endpoint } => {
                let extension = has(self.features, wire::F_EXTENSION);
                self.domains.probe(endpoint, extension).map(|properties| reply.extend(properties))
            }
            Request::Hello { .. } if self.guest != Guest::NoDriver => {
                Err(Refusal::Invalid("a second HELLO needs a reset first"))
            }
            Request::Hello { guest, can_switch } => {
                self.can_switch = can_switch;
                self.meet(guest);
                self.policy_in_force().map(|policy| reply.extend(self.describe(&policy).as_bytes()))
            }
            Request::Switch(request) => {
                let policy = self.step_switch(request)?;
                policy.iter().for_each(|policy| reply.extend(self.describe(policy).as_bytes()));
                Ok(())
            }
            Request::Batch { domain, ops } => {
                let mut done = 0;
                let result = self.apply(domain, ops, &mut done);
                reply.extend(wire::BatchReply { done }.as_bytes());
                result
            }
            Request::Counters { cpu, phys, size } => {
                self.counters.add(cpu, phys, size, self.domains.ram())
            }
        }
    }

    fn policy_in_force(&self) -> Result<Policy, Refusal> {
        let InForce { policy, reason, .. } = self.in_force();
        policy.ok_or(Refusal::Unsupported(reason.unwrap_or_default()))
    }

    fn describe(&self, policy: &Policy) -> wire::Policy {
        let settings = &policy.settings;
        wire::Policy {
            generation: self.switches.offered(),
            id: policy.definition.wire_id,
            allocator: settings.allocator as u8,
            deferred: policy.defers_unmaps().into(),
            flush_batch: settings.batch,
            flush_delay_us: settings.delay.as_micros() as u32,
            granule_order: (settings.granule / PAGE_SIZE).ilog2() as u8,
            cache_granules: policy.cache_granules(&self.resources()),
            idle_ms: settings.idle.as_millis() as u32,
            ram_end: ram::end(self.domains.ram()),
            ..Default::default()
        }
    }

    /// Under `software` the host alone decides what is mapped.
    fn map(&mut self, domain: u32, mapping: Mapping) -> Result<(), Refusal> {
        match self.policy.definition.checks_descriptors {
            true => Err(Refusal::Unsupported("this policy takes grants, not maps")),
            false => self.domains.map(domain, mapping),
        }
    }

    fn apply(&mut self, domain: u32, ops: &[wire::Op], done: &mut u32) -> Result<(), Refusal> {
        let is_unmap = |op: &wire::Op| op.r#type == wire::OP_UNMAP;
        let takes_grants = self.policy.definition.checks_descriptors;
        let (limit, mut mapped) = (self.domains.ledger.space_limit, 0);
        for run in ops.chunk_by(|left, right| is_unmap(left) && is_unmap(right)) {
            let op = &run[0];
            // With unmaps between them, a batch's maps could hold the lock for as long as they liked.
            if mapped > limit {
                return Err(Refusal::SpaceLimit(limit));
            }
            match op.r#type {
                wire::OP_UNMAP => {
                    let (unmapped, result) =
                        self.domains.unmap(domain, run.iter().map(request::op_range));
                    *done += unmapped as u32;
                    result?;
                    continue;
                }
                wire::OP_MAP => {
                    self.map(domain, request::op_mapping(op)?)?;
                    mapped += u64::from(op.pages) * PAGE_SIZE;
                }
                wire::OP_MAP_RAM if self.policy_in_force()?.definition.maps_all_ram => {
                    self.domains.map_ram(domain, op.address)?;
                    mapped += ram::size(self.domains.ram());
                }
                wire::OP_MAP_QUEUE if !takes_grants => {
                    self.domains.add_map_queue(domain, (op.pages > 0).then_some(op.phys))?;
                }
                wire::OP_GRANT_TABLE if takes_grants => {
                    let keep =
                        (self.policy.cache_granules(&self.resources()), self.policy.settings.idle);
                    self.domains.extend_grants(domain, op.phys, op.pages, keep)?;
                }
                wire::OP_REVOKE if takes_grants => {
                    self.domains.revoke(domain, request::op_range(op)?)?
                }
                _ => {
                    return Err(Refusal::Unsupported(
                        "an operation is unknown or not this policy's",
                    ));
                }
            }
            *done += 1;
        }
        Ok(())
    }

    /// How often each limit has turned a map away, by the name that an operator knows it by.
    fn limits_hit(&self, guest: Option<&wire::Counters>) -> BTreeMap<String, u64> {
        let in_guest = guest.into_iter().flat_map(|it| {
            [
                ("cap", it.at_cap),
                ("addresses", it.out_of_addresses),
                ("guest_memory", it.out_of_memory),
            ]
        });
        let all = self.domains.ledger.limits_hit.iter().map(|(name, count)| (*name, *count));
        let hit = all.chain(in_guest).filter(|(_, count)| *count > 0);
        hit.map(|(name, count)| (name.into(), count)).collect()
    }

    /// All but the reachable bytes, which take too long to add up under the lock.
    pub fn status(&self) -> Protection {
        let InForce { policy, reason, .. } = self.in_force();
        let shortfall = policy.as_ref().and_then(|policy| policy.shortfall_of(self.guest));
        let reason = reason.or(shortfall);
        let (halted, guest) = (self.domains.halt(), self.counters.sum(self.domains.ram()));
        let switching = self.switches.target().map(|_| "a switch is under way");
        Protection {
            granule_bytes: policy.as_ref().map_or(PAGE_SIZE, |policy| policy.settings.granule),
            requested_policy: self.switches.target().unwrap_or(&self.policy).to_string(),
            policy_in_force: policy.filter(|_| halted.is_none()).map(|policy| policy.to_string()),
            reason: halted.or(self.driver_overdue().or(reason).or(switching).map(String::from)),
            switching: self.switches.status(),
            faults: self.hears_faults.then_some(self.domains.ledger.faults),
            pinned_bytes: self.domains.ledger.pinned,
            pin_limit_bytes: self.domains.ledger.pin_limit,
            reachable_bytes: 0,
            host_mappings: self.domains.host_mappings(),
            devices: self.domains.devices(self.hears_faults),
            rejections: self.domains.ledger.rejections.clone().into(),
            host: self.domains.ledger.counters.clone(),
            limits_hit: self.limits_hit(guest.as_ref()),
            guest: guest.map(GuestCounters::from),
        }
    }
}
