//! The objects that one lock covers: the policy's enforcement, a switch, the balloon and a park.

use std::sync::Arc;

use ringfence_policies::{Invalidation, Limits, Policy};

use super::balloon::Balloon;
use super::board::{Board, Snapshot};
use super::events::Events;
use super::park::Park;
use super::switch::Switches;
use super::{BalloonConfig, CrashWatcher, SpareMemory};
use crate::ram::GuestRam;

pub mod answers;
mod batch;
mod enforcement;
pub mod report;
mod session;

pub use enforcement::{ASLEEP, Enforcement};

#[derive(Clone, Default)]
pub struct IommuConfig {
    pub policy: Policy,
    pub limits: Limits,
    /// The frontend gets a request queue for each vCPU.
    pub vcpus: u16,
    /// When a stock driver unmaps. `None` if the guest's firmware has no VIOT, without which such
    /// a driver finds no endpoint.
    pub stock_driver: Option<Invalidation>,
    /// Bytes that the process may pin, if there is a limit.
    pub memlock: Option<u64>,
    /// The tenant's events, which may outlast this IOMMU.
    pub events: Events,
    pub crash_watcher: Option<CrashWatcher>,
    pub balloon: Option<BalloonConfig>,
    /// The most RAM that may be added while the guest runs.
    pub hotplug_bytes: u64,
    /// Without this gauge, all RAM is pinned unchecked.
    pub spare_memory: Option<SpareMemory>,
}

pub struct Service {
    pub enforcement: Enforcement,
    pub switches: Switches,
    pub balloon: Balloon,
    pub park: Park,
    pub board: Arc<Board>,
    hotplug_bytes: u64,
}

impl Service {
    pub fn new(config: IommuConfig) -> Self {
        let service = Self {
            board: Arc::new(Board::new(config.limits.clone(), config.events.clone())),
            switches: Switches::default(),
            park: Park::default(),
            balloon: Balloon { config: config.balloon, ..Balloon::default() },
            hotplug_bytes: config.hotplug_bytes,
            enforcement: Enforcement::new(config),
        };
        service.publish();
        service
    }

    /// Takes a step of a switch. If that ends the switch, the guest and status learn of it.
    #[inline]
    pub fn step<T>(&mut self, step: impl FnOnce(&mut Switches, &mut Enforcement) -> T) -> T {
        let was_open = self.switches.target().is_some();
        let value = step(&mut self.switches, &mut self.enforcement);
        if was_open && self.switches.target().is_none() {
            self.balloon.config.inspect(|_| self.enforcement.session.tell_of_memory());
            self.publish();
        }
        value
    }

    #[inline]
    pub fn ram(&self) -> &GuestRam {
        &self.enforcement.domains.host.ram
    }

    pub fn reset(&mut self, power_on: bool) {
        self.step(Switches::abandon);
        if power_on {
            self.park = Park::default();
        }
        self.enforcement.reset(power_on);
    }

    /// The policies that the tenant has, or may have when its switch ends.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.switches.policies().chain([&self.enforcement.policy])
    }

    pub fn why_memory_stays(&self) -> Option<&'static str> {
        let pins_all = self.policies().any(Policy::maps_all_ram);
        self.balloon.why_memory_stays(pins_all, &self.enforcement.domains.host.ram)
    }

    /// Call it after every change of policy, mode, devices or RAM, and before a switch pins anything.
    pub fn publish(&self) {
        let host = &self.enforcement.domains.host;
        self.board.post(Snapshot {
            policy: self.enforcement.policy.clone(),
            ram: host.ram.clone(),
            gates: host.groups.members().map(|member| member.gate.clone()).collect(),
            status: report::status(self),
        });
    }
}
