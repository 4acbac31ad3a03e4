//! The one description of a tenant's protection that every view of it is made from.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use ringfence_policies::{Copying, Limits, PinLimiter};
use serde::{Deserialize, Serialize};

use super::{Figures, wire};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Protection {
    pub requested_policy: String,
    /// `None` while DMA is blocked.
    pub policy_in_force: Option<String>,
    /// Why the two differ.
    pub reason: Option<String>,
    /// Until it ends, count only on what both policies stop.
    pub switching: Option<Switching>,
    /// While a switch drains: the buffers that it still waits for.
    #[serde(default)]
    pub draining: Option<u64>,
    /// Buffers from an earlier policy, which expose the rest of their pages.
    #[serde(default)]
    pub kept_in_place: u64,
    /// Whether a long request is being served. The figures are then from before it, and all RAM counts as reachable.
    #[serde(default)]
    pub busy: bool,
    #[serde(default)]
    pub limits: LimitsStatus,
    /// DMA that the host IOMMU blocked, as far as its kernel said so. `None` if nobody reads its log.
    pub faults: Option<u64>,
    /// As the memlock limit counts it: a page that is mapped twice counts twice.
    pub pinned_bytes: u64,
    pub pin_limit_bytes: Option<u64>,
    #[serde(default)]
    pub pin_limit_by: Option<PinLimiter>,
    /// The guest's 2 MiB frames in which a page is pinned. The host can neither swap nor merge one whole.
    #[serde(default)]
    pub pinned_frames: u64,
    /// `None` unless the operator has asked for memory back.
    #[serde(default)]
    pub balloon: Option<BalloonStatus>,
    /// Guest RAM that some device can reach now.
    pub reachable_bytes: u64,
    /// The unit in which the policy in force maps.
    pub granule_bytes: u64,
    pub host_mappings: u64,
    /// The most that the host IOMMU's page tables can have come to, and their bound.
    #[serde(default)]
    pub page_table_bytes: u64,
    #[serde(default)]
    pub page_table_limit_bytes: u64,
    /// Or since the guest's driver started, if that is later.
    #[serde(default)]
    pub since_switch: Figures,
    /// How often a map has met each limit, by the limit's name.
    #[serde(default)]
    pub limits_hit: BTreeMap<String, u64>,
    pub devices: Vec<DeviceStatus>,
    /// The last 16, oldest first.
    pub rejections: Vec<Rejection>,
    pub host: HostCounters,
    /// The guest's own word. `None` unless it runs `ringfence.ko`.
    pub guest: Option<GuestCounters>,
    /// The release of that `ringfence.ko`, or `unknown` for one that does not say.
    #[serde(default)]
    pub frontend_version: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct BalloonStatus {
    /// What the guest is to do without, and what it says that it does.
    pub wanted_bytes: u64,
    pub held_bytes: u64,
    pub free_page_reporting: bool,
    pub deflate_on_oom: bool,
    /// Whether the guest reports its free pages now.
    pub reporting: bool,
    /// Why memory does not come back as asked.
    pub reason: Option<String>,
}

/// The `[limits]` of the host and of the tenant's file together. `None` is no limit.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct LimitsStatus {
    pub max_pinned_bytes: Option<u64>,
    pub on_fault: Option<String>,
    pub policies: Option<Vec<String>>,
}

impl From<&Limits> for LimitsStatus {
    fn from(limits: &Limits) -> Self {
        let acts = limits.on_fault != Default::default();
        Self {
            max_pinned_bytes: limits.max_pinned,
            on_fault: acts.then(|| limits.on_fault.name().into()),
            policies: limits.policy_names().map(|all| all.into_iter().map(Into::into).collect()),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DeviceStatus {
    pub host_address: String,
    pub guest_address: String,
    /// `type1` or `iommufd`.
    pub host_iommu: String,
    pub domain: Option<u32>,
    pub dma: Dma,
    /// Its driver in the guest, by the frontend's word.
    #[serde(default)]
    pub driver: Option<String>,
    /// Whether that driver has given the device to a process of the guest, as for DPDK.
    #[serde(default)]
    pub in_user_space: bool,
    /// What the guest's kernel has counted. `None` without a frontend or a network interface.
    #[serde(default)]
    pub traffic: Option<Traffic>,
    #[serde(default)]
    pub numa_node: Option<u32>,
    /// `None` without a driver, or if the policy copies nothing.
    #[serde(default)]
    pub copying: Option<Copying>,
    pub faults: Option<u64>,
    pub profile: Option<String>,
    /// `None` if the policy needs to see none of its registers.
    pub trapped: Option<Trapped>,
    /// After a rejection, until the driver sets them up again.
    pub stopped_queues: Vec<String>,
    /// The interrupt vectors that the guest uses and the host could not provide.
    #[serde(default)]
    pub missing_vectors: u32,
    /// Those of its group.
    #[serde(default)]
    pub kept_in_place: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Traffic {
    pub sent: Flow,
    pub received: Flow,
}

/// One direction of a NIC's traffic, since its driver was bound.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Flow {
    pub packets: u64,
    pub bytes: u64,
    pub drops: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trapped {
    ReceiveDoorbells,
    Doorbells,
    Registers,
}

/// A descriptor or a register write that `software` kept from the NIC.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Rejection {
    pub device: String,
    pub queue: Option<String>,
    /// The buffer's or ring's address as the driver knows it, or the register's offset.
    pub address: u64,
    pub cause: Cause,
    pub reason: String,
}

impl fmt::Display for Rejection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:#x} on {}", self.address, self.device)?;
        self.queue.iter().try_for_each(|queue| write!(out, ", queue {queue}"))?;
        write!(out, ": {}", self.reason)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    NotGranted,
    PastGrant,
    WrongDirection,
    Replay,
    Revoked,
    Malformed,
    RingIsLive,
    Growth,
    ClosedRegister,
    Unmappable,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dma {
    Blocked,
    Translated,
    AllRam,
    /// Blocked after a fault, until the guest reboots or the policy is set again.
    Quarantined,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Switching {
    pub from: String,
    pub to: String,
}

/// Of a switch.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "outcome", rename_all = "kebab-case")]
pub enum Outcome {
    Done {
        /// From the stop of the guest's NICs until their links were back, or 0 if none was stopped.
        pause_ms: u64,
        #[serde(default)]
        kept_in_place: u64,
    },
    /// The old policy stays.
    Refused {
        reason: String,
    },
    TimedOut {
        reason: String,
    },
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Fault {
    /// The device's PCI address on the host.
    pub device: String,
    /// The I/O address.
    pub address: u64,
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    Read,
    Write,
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let access = if self.direction == Direction::Write { "write to" } else { "read of" };
        write!(out, "a {access} {:#x} by {}", self.address, self.device)
    }
}

/// Counted since launch.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct HostCounters {
    /// Kicks of a request queue.
    pub exits: u64,
    pub requests: u64,
    /// The requests among them in which the frontend says which drivers it has and what they hold, or gives memory back.
    #[serde(default)]
    pub reports: u64,
    pub maps: u64,
    pub unmaps: u64,
    pub map_ioctls: u64,
    pub unmap_ioctls: u64,
    /// Requests that failed, and those of them that failed at a limit.
    pub refused: u64,
    pub refused_at_limit: u64,
    /// Entry n counts the requests that removed from 2^n to 2^(n+1) - 1 mappings; the last has no end.
    pub flush_sizes: [u64; 10],
    /// Trapped accesses to assigned devices, and the doorbells among them.
    pub register_exits: u64,
    pub doorbells: u64,
    /// Maps that came on credit, and doorbells that had to wait for one.
    pub queued_maps: u64,
    pub withheld_doorbells: u64,
    /// Under `software`: descriptors that passed, and descriptors and writes that did not.
    pub descriptors: u64,
    pub rejected: u64,
    /// Switches of policy that were done.
    pub switches: u64,
    /// Buffers that unbound drivers left mapped, as the frontend reported them.
    #[serde(default)]
    pub leaked_buffers: u64,
    /// Under `software`: pages that went to make room, and for their idle time.
    #[serde(default)]
    pub evictions_at_cap: u64,
    #[serde(default)]
    pub evictions_when_idle: u64,
}

impl HostCounters {
    pub(super) fn count_flush(&mut self, mappings: u64) {
        if let Some(order) = mappings.checked_ilog2() {
            self.flush_sizes[(order as usize).min(self.flush_sizes.len() - 1)] += 1;
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct ByDirection {
    pub to_device: u64,
    pub from_device: u64,
    pub both_ways: u64,
}

impl ByDirection {
    pub fn total(&self) -> u64 {
        self.to_device.wrapping_add(self.from_device).wrapping_add(self.both_ways)
    }
}

/// Counted since the frontend started.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct GuestCounters {
    pub maps: ByDirection,
    /// Maps that needed nothing from the host.
    pub reuses: ByDirection,
    pub unmaps: u64,
    pub failures: u64,
    pub exits: u64,
    pub flushes: u64,
    pub flushed: u64,
    pub evictions: u64,
    #[serde(default)]
    pub evictions_when_idle: u64,
    #[serde(default)]
    pub bytes_copied: u64,
    pub take_backs: u64,
    pub pool_misses: u64,
    pub mapped_bytes: u64,
    /// Buffers that `bounce` did not copy.
    #[serde(default)]
    pub in_place: u64,
}

impl From<wire::Counters> for GuestCounters {
    fn from(sum: wire::Counters) -> Self {
        let by_direction = |[to_device, from_device, both_ways]: [u64; 3]| ByDirection {
            to_device,
            from_device,
            both_ways,
        };
        Self {
            maps: by_direction(sum.maps),
            reuses: by_direction(sum.reuses),
            unmaps: sum.unmaps,
            failures: sum.failures,
            exits: sum.exits,
            flushes: sum.flushes,
            flushed: sum.flushed,
            evictions: sum.evictions,
            evictions_when_idle: sum.evictions_when_idle,
            bytes_copied: sum.bytes_copied,
            take_backs: sum.take_backs,
            pool_misses: sum.pool_misses,
            in_place: sum.in_place,
            mapped_bytes: sum.pages_mapped.saturating_sub(sum.pages_unmapped) << wire::PAGE_SHIFT,
        }
    }
}

/// How many units of this size the ranges touch. They must be in the order of their starts.
pub(super) fn distinct_units(ranges: &[Range<u64>], unit: u64) -> u64 {
    let (mut units, mut covered) = (0, 0);
    for range in ranges {
        let (start, end) = (range.start / unit, range.end.div_ceil(unit));
        units += end.saturating_sub(start.max(covered));
        covered = covered.max(end);
    }
    units
}
