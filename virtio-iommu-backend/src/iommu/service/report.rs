//! What the service contributes to status.

use std::collections::BTreeMap;

use ringfence_policies::{InForce, PAGE_SIZE, Policy};

use super::Service;
use crate::iommu::board::Snapshot;
use crate::iommu::status::{DeviceStatus, GuestCounters, Protection};
use crate::iommu::{Figures, wire};

const NO_SOCKET_PAGES: &str = "the guest copies all that it sends: socket pages need Linux 6.2 or later, with CONFIG_DYNAMIC_FTRACE and kernel.ftrace_enabled=1";
const SWITCHING: &str = "a switch is under way; count only on what both policies stop";

impl Service {
    pub fn guest_counters(&self) -> Option<wire::Counters> {
        self.counters.sum(self.domains.ram())
    }

    pub fn totals(&self) -> Figures {
        Figures::totals(
            &self.domains.ledger.counters,
            self.guest_counters().map(Into::into).as_ref(),
        )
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

    /// Buffers from an earlier policy that expose more than the present one does.
    pub fn wider_buffers(&self) -> u64 {
        self.domains.groups.iter().fold(0, |sum, group| sum.saturating_add(group.holdings.wider))
    }

    /// What they copy is as under this policy.
    pub fn devices(&self, policy: Option<&Policy>) -> Vec<DeviceStatus> {
        let groups = self.domains.groups.iter();
        let members = groups.flat_map(|group| group.members.iter().map(move |it| (group, it)));
        members.map(|(group, it)| group.describe(it, self.domains.mode_for(it), policy)).collect()
    }

    /// All but the faults, and what is reachable, which takes too long to add up under the lock.
    fn status(&self) -> Protection {
        let InForce { policy, reason } = self.in_force();
        let policy = self.switches.still_weaker().cloned().or(policy);
        let is_dead = self.wants_passthrough && self.domains.mappings().next().is_none();
        let policy = policy.filter(|_| !is_dead);
        let shortfall = policy.as_ref().and_then(|policy| policy.shortfall_of(self.guest));
        let lacks_socket_pages =
            self.domains.groups.iter().any(|it| it.holdings.lacks_socket_pages);
        let shortfall = shortfall.or(lacks_socket_pages.then_some(NO_SOCKET_PAGES));
        let switching = self.switches.target().map(|_| SWITCHING);
        let reason = self.advice().or(reason).or(shortfall).or(switching);
        let (ledger, groups) = (&self.domains.ledger, &self.domains.groups);
        let halted = self.domains.check_running().err().map(|refusal| refusal.to_string());
        let guest = self.guest_counters();
        let totals = Figures::totals(&ledger.counters, guest.map(Into::into).as_ref());
        Protection {
            devices: self.devices(policy.as_ref()),
            granule_bytes: policy.as_ref().map_or(PAGE_SIZE, |policy| policy.settings.granule),
            requested_policy: self.switches.target().unwrap_or(&self.policy).to_string(),
            policy_in_force: policy.filter(|_| halted.is_none()).map(|policy| policy.to_string()),
            reason: halted.or(reason.map(String::from)),
            switching: self.switches.status(),
            draining: self.switches.is_draining().then(|| self.wider_buffers()),
            kept_in_place: self.wider_buffers(),
            busy: false,
            limits: (&self.board.limits).into(),
            faults: None,
            pinned_bytes: ledger.pinned,
            pin_limit_bytes: ledger.pin_limit.map(|limit| limit.bytes),
            pin_limit_by: ledger.pin_limit.map(|limit| limit.by),
            reachable_bytes: 0,
            pinned_frames: 0,
            balloon: self.balloon_status(),
            host_mappings: groups.iter().map(|group| group.container.mappings()).sum(),
            page_table_bytes: groups.iter().map(|group| group.container.tables.bytes()).sum(),
            page_table_limit_bytes: groups.len() as u64 * ledger.table_limit.bytes(),
            since_switch: totals.since(&self.at_switch),
            rejections: ledger.rejections.clone().into(),
            host: ledger.counters.clone(),
            limits_hit: self.limits_hit(guest.as_ref()),
            guest: guest.map(GuestCounters::from),
        }
    }

    /// Call it after every change of policy, mode, devices or RAM, and before a switch pins anything.
    pub fn publish(&self) {
        self.board.post(Snapshot {
            policy: self.policy.clone(),
            ram: self.domains.ram().clone(),
            gates: self.domains.groups.members().map(|member| member.gate.clone()).collect(),
            status: self.status(),
        });
    }
}
