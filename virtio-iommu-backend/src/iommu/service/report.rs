//! What the service contributes to status.

use std::collections::BTreeMap;

use ringfence_policies::{InForce, PAGE_SIZE, Policy};

use super::{Enforcement, Service};
use crate::iommu::domains::Domains;
use crate::iommu::host_side::HostSide;
use crate::iommu::ledger::Ledger;
use crate::iommu::status::{DeviceStatus, GuestCounters, Protection};
use crate::iommu::{Figures, wire};

const NO_SOCKET_PAGES: &str = "the guest copies all that it sends: socket pages need Linux 6.2 or later, with CONFIG_DYNAMIC_FTRACE and kernel.ftrace_enabled=1";
const SWITCHING: &str = "a switch is under way; count only on what both policies stop";

/// How often each limit has turned a map away, by the name that an operator knows it by.
fn limits_hit(ledger: &Ledger, guest: Option<&wire::Counters>) -> BTreeMap<String, u64> {
    let in_guest = guest.into_iter().flat_map(|it| {
        [("cap", it.at_cap), ("addresses", it.out_of_addresses), ("guest_memory", it.out_of_memory)]
    });
    let all = ledger.limits_hit.iter().map(|(name, count)| (*name, *count));
    let hit = all.chain(in_guest).filter(|(_, count)| *count > 0);
    hit.map(|(name, count)| (name.into(), count)).collect()
}

/// Describes each device, with what this policy would copy for it.
pub fn devices(domains: &Domains, policy: Option<&Policy>) -> Vec<DeviceStatus> {
    let groups = domains.host.groups.iter();
    let members = groups.flat_map(|group| group.members.iter().map(move |it| (group, it)));
    let describe = members.map(|(group, member)| DeviceStatus {
        stopped_queues: domains.host.nics.stopped_queues(member.endpoint.id),
        traffic: member.driver.as_ref().and_then(|driver| driver.traffic(&domains.host.ram)),
        ..group.describe(member, domains.mode_for(member), policy)
    });
    describe.collect()
}

/// Status without the faults, and without what is reachable, which takes too long to add up under the lock.
pub fn status(service: &Service) -> Protection {
    let Service { enforcement, switches, balloon, .. } = service;
    let Enforcement { domains, session, .. } = enforcement;
    let HostSide { ledger, groups, ram, .. } = &domains.host;
    let InForce { policy, reason } = enforcement.in_force();
    let policy = switches.still_weaker().cloned().or(policy);
    let is_dead = session.wants_passthrough && domains.mappings().next().is_none();
    let policy = policy.filter(|_| !is_dead);
    let shortfall = policy.as_ref().and_then(|policy| policy.shortfall_of(session.guest));
    let lacks_socket_pages = groups.iter().any(|it| it.holdings.lacks_socket_pages);
    let shortfall = shortfall.or(lacks_socket_pages.then_some(NO_SOCKET_PAGES));
    let switching = switches.target().map(|_| SWITCHING);
    let reason = enforcement.advice().or(reason).or(shortfall).or(switching);
    let halted = domains.host.check_running().err().map(|refusal| refusal.to_string());
    let guest = enforcement.guest_counters();
    let totals = Figures::totals(&ledger.counters, guest.map(Into::into).as_ref());
    Protection {
        devices: devices(domains, policy.as_ref()),
        granule_bytes: policy.as_ref().map_or(PAGE_SIZE, |policy| policy.settings.granule),
        requested_policy: switches.target().unwrap_or(&enforcement.policy).to_string(),
        policy_in_force: policy.filter(|_| halted.is_none()).map(|policy| policy.to_string()),
        reason: halted.or(reason.map(String::from)),
        switching: switches.status(),
        draining: switches.is_draining().then(|| enforcement.wider_buffers()),
        kept_in_place: enforcement.wider_buffers(),
        busy: false,
        limits: (&enforcement.limits).into(),
        faults: None,
        pinned_bytes: ledger.pinned,
        pin_limit_bytes: ledger.pin_limit.map(|limit| limit.bytes),
        pin_limit_by: ledger.pin_limit.map(|limit| limit.by),
        reachable_bytes: 0,
        pinned_frames: 0,
        balloon: balloon.status(session.memory, service.why_memory_stays(), ram),
        host_mappings: groups.iter().map(|group| group.container.mappings()).sum(),
        page_table_bytes: groups.iter().map(|group| group.container.tables.bytes()).sum(),
        page_table_limit_bytes: groups.len() as u64 * ledger.table_limit.bytes(),
        since_switch: totals.since(&enforcement.at_switch),
        rejections: ledger.rejections.clone().into(),
        host: ledger.counters.clone(),
        limits_hit: limits_hit(ledger, guest.as_ref()),
        frontend_version: session.release.clone(),
        guest: guest.map(GuestCounters::from),
    }
}
