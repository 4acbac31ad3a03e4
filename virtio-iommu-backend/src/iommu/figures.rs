//! The counts that describe a stretch of time, and the load by which a policy is advised.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ringfence_policies::Load;
use serde::{Deserialize, Serialize};

use super::Iommu;
use super::service::Enforcement;
use super::status::{GuestCounters, HostCounters};

const READING_PATIENCE: Duration = Duration::from_secs(5);
const READING_PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Figures {
    pub milliseconds: u64,
    /// Kicks and trapped accesses.
    pub exits: u64,
    pub ioctls: u64,
    pub maps: u64,
    pub reuses: u64,
    pub evictions_at_cap: u64,
    pub evictions_when_idle: u64,
    pub bytes_copied: u64,
}

impl Figures {
    /// The guest's counts are its own word, so they may be anything.
    pub fn totals(host: &HostCounters, guest: Option<&GuestCounters>) -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let of_guest = |count: fn(&GuestCounters) -> u64| guest.map_or(0, count);
        let at_cap = of_guest(|it| it.evictions.saturating_sub(it.evictions_when_idle));
        Self {
            milliseconds: START.elapsed().as_millis() as u64,
            exits: host.exits + host.register_exits,
            ioctls: host.map_ioctls + host.unmap_ioctls,
            maps: of_guest(|it| it.maps.total()),
            reuses: of_guest(|it| it.reuses.total()),
            evictions_at_cap: at_cap.saturating_add(host.evictions_at_cap),
            evictions_when_idle: of_guest(|it| it.evictions_when_idle)
                .saturating_add(host.evictions_when_idle),
            bytes_copied: of_guest(|it| it.bytes_copied),
        }
    }

    fn with_each(&self, other: &Self, change: impl Fn(u64, u64) -> u64) -> Self {
        let each = |count: fn(&Self) -> u64| change(count(self), count(other));
        Self {
            milliseconds: each(|it| it.milliseconds),
            exits: each(|it| it.exits),
            ioctls: each(|it| it.ioctls),
            maps: each(|it| it.maps),
            reuses: each(|it| it.reuses),
            evictions_at_cap: each(|it| it.evictions_at_cap),
            evictions_when_idle: each(|it| it.evictions_when_idle),
            bytes_copied: each(|it| it.bytes_copied),
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        self.with_each(earlier, u64::saturating_sub)
    }

    pub fn per_second(&self) -> Self {
        let seconds = self.milliseconds.max(1) as f64 / 1000.0;
        self.with_each(self, |count, _| (count as f64 / seconds).round() as u64)
    }
}

fn load(enforcement: &Enforcement) -> Load {
    let (host, totals) = (&enforcement.domains.host.ledger.counters, enforcement.totals());
    let mut load = Load {
        milliseconds: totals.milliseconds,
        // Without a frontend, the host sees every map, but not its direction.
        maps_out: host.maps,
        reuses: totals.reuses,
        exits: totals.exits,
        host_changes: host.maps + host.unmaps,
        bytes_copied: totals.bytes_copied,
        evictions_at_cap: totals.evictions_at_cap,
        evictions_when_idle: totals.evictions_when_idle,
        ..Load::default()
    };
    if let Some(guest) = enforcement.guest_counters() {
        let [to_device, from_device, both_ways] = guest.maps;
        (load.maps_out, load.maps_in) = (to_device, from_device.wrapping_add(both_ways));
        load.maps_in_place = guest.in_place;
        [load.packets_out, load.packets_in] = guest.packets;
        [load.bytes_out, load.bytes_in] = guest.bytes;
    }
    load
}

impl Iommu {
    /// The counts so far. It has the frontend read its NICs' first, and waits for that.
    pub fn load(&self) -> Load {
        let readings =
            || self.service.lock().enforcement.guest_counters().map(|it| it.traffic_readings);
        let (before, start, service) = (readings(), Instant::now(), self.service.lock());
        let session = &service.enforcement.session;
        let can_read = session.can_switch && service.switches.offered() == 0;
        let interrupt = session.config_interrupt.as_ref().filter(|_| can_read && before.is_some());
        let is_asked = interrupt.map(|it| it.signal()).is_some();
        drop(service);
        while is_asked && readings() == before && start.elapsed() < READING_PATIENCE {
            std::thread::sleep(READING_PAUSE);
        }
        load(&self.service.lock().enforcement)
    }
}
