//! What the operator wants back of the guest's RAM, and the MEMORY request in which it comes.

use std::ops::Range;

use ringfence_policies::options::format_size;
use ringfence_policies::{PAGE_SIZE, Policy};

use super::domains::Domains;
use super::domains::giving_back::give_back;
use super::status::BalloonStatus;
use super::{Iommu, Refusal, wire};
use crate::backing;
use crate::ram::{self, GuestRam};

const PINS_ALL: &str = "direct-map pins all RAM, so none can go back; choose another policy";
const HUGE_PAGES: &str = "huge pages stay reserved, because the guest would hang if it touched one that another tenant had taken; launch it without hugepages=on";
const NO_FRONTEND: &str =
    "the guest has no frontend that gives memory back; load or update ringfence.ko";
const NO_REPORTS: &str = "the guest's kernel reports no free pages; it needs CONFIG_PAGE_REPORTING, no page poisoning and no other balloon";

/// The keys of `--balloon`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BalloonConfig {
    /// Bytes that the guest is to do without.
    pub size: u64,
    pub free_page_reporting: bool,
    pub deflate_on_oom: bool,
    /// The operator vouches that no other process pins the guest's RAM.
    pub unpinned: bool,
}

impl BalloonConfig {
    pub fn check(&self, ram_bytes: u64, policy: &Policy) -> Result<(), Refusal> {
        if self.size > 0 && policy.maps_all_ram() {
            return Err(Refusal::Unsupported(PINS_ALL));
        } else if self.size > 0 && self.size >= ram_bytes {
            let [size, ram] = [self.size, ram_bytes].map(format_size);
            return Err(Refusal::Unfit(format!(
                "a balloon of {size} would leave nothing of {ram}; make it smaller"
            )));
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Balloon {
    /// Without a balloon, the host backs all RAM, whatever the guest says.
    pub config: Option<BalloonConfig>,
    /// Why no memory may go back, if someone else has pinned it.
    pub kept_for: Option<&'static str>,
    /// The same, if ringfence only cannot rule that out.
    pub doubt: Option<&'static str>,
}

impl Balloon {
    /// `pins_all` says whether the tenant has, or may be about to get, a policy that pins all RAM.
    pub fn why_memory_stays(&self, pins_all: bool, ram: &GuestRam) -> Option<&'static str> {
        self.kept_for
            .or(self.doubt.filter(|_| !self.config.is_some_and(|it| it.unpinned)))
            .or(pins_all.then_some(PINS_ALL))
            .or_else(|| backing::has_reserved_pages(ram).then_some(HUGE_PAGES))
    }

    /// Frees what the guest has given up, and returns what the host wants of it now.
    pub fn answer(
        &self,
        domains: &mut Domains,
        given_up: &[Range<u64>],
        may_free: bool,
    ) -> Result<wire::MemoryReply, Refusal> {
        let config = self.config.filter(|_| may_free);
        // The guest may not have heard yet that its pages are not wanted.
        if config.is_some() && !given_up.is_empty() {
            give_back(domains, given_up)?;
        }
        let BalloonConfig { size, free_page_reporting, deflate_on_oom, .. } =
            config.unwrap_or_default();
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        Ok(wire::MemoryReply {
            balloon_pages: size / PAGE_SIZE,
            ram_end: ram::end(&domains.host.ram),
            flags: flag(free_page_reporting, wire::MEMORY_F_REPORT)
                | flag(deflate_on_oom, wire::MEMORY_F_DEFLATE_ON_OOM),
            reserved: 0,
        })
    }

    pub fn check_allows(&self, policy: &Policy) -> Result<(), Refusal> {
        match self.config.map_or(0, |it| it.size) {
            size @ 1.. if policy.maps_all_ram() => Err(Refusal::Unfit(format!(
                "{} pins all RAM, and the balloon takes {} of it; give that back with `ringfence resize` first",
                policy.name(),
                format_size(size)
            ))),
            _ => Ok(()),
        }
    }

    /// `word` is the frontend's last MEMORY request.
    pub fn status(
        &self,
        word: Option<wire::Memory>,
        why_memory_stays: Option<&'static str>,
        ram: &GuestRam,
    ) -> Option<BalloonStatus> {
        let BalloonConfig { size, free_page_reporting, deflate_on_oom, .. } = self.config?;
        let reporting = word.is_some_and(|it| it.flags & wire::MEMORY_F_REPORT != 0);
        let held = word.map_or(0, |it| it.balloon_pages.saturating_mul(PAGE_SIZE));
        let reason = why_memory_stays
            .or(word.is_none().then_some(NO_FRONTEND))
            .or((free_page_reporting && !reporting).then_some(NO_REPORTS));
        Some(BalloonStatus {
            wanted_bytes: size / PAGE_SIZE * PAGE_SIZE,
            held_bytes: held.min(ram::size(ram)),
            free_page_reporting,
            deflate_on_oom,
            reporting,
            reason: reason.map(Into::into),
        })
    }
}

impl Iommu {
    /// Sets what the guest is to do without, of so much RAM. It waits for the request that is being served.
    pub fn set_balloon(&self, size: u64, ram_bytes: u64) -> Result<(), Refusal> {
        self.change(|service| {
            if let Some(reason) = service.why_memory_stays().filter(|_| size > 0) {
                return Err(Refusal::Unsupported(reason));
            }
            let config = BalloonConfig { size, ..service.balloon.config.unwrap_or_default() };
            config.check(ram_bytes, &service.enforcement.policy)?;
            service.balloon.config = Some(config);
            service.enforcement.session.tell_of_memory();
            Ok(())
        })
    }

    /// Fails unless the guest can follow a change now.
    pub fn check_follows_balloon(&self) -> Result<(), Refusal> {
        let service = self.service.lock();
        let reason = service.why_memory_stays().or(service
            .enforcement
            .session
            .memory
            .is_none()
            .then_some(NO_FRONTEND));
        reason.map_or(Ok(()), |reason| Err(Refusal::Unsupported(reason)))
    }

    /// Call it before anything else pins the guest's RAM. From then on, no page goes back.
    pub fn keep_all_memory(&self, reason: &'static str) {
        self.change(|service| {
            service.balloon.kept_for = Some(reason);
            service.enforcement.session.tell_of_memory();
        });
    }

    /// While another process may pin the guest's RAM, no page goes back without the operator's word.
    pub fn doubt_memory(&self, reason: Option<&'static str>) {
        self.change(|service| {
            service.balloon.doubt = reason;
            service.enforcement.session.tell_of_memory();
        });
    }

    /// The balloon as it was at the last status or upkeep.
    pub fn balloon(&self) -> Option<BalloonStatus> {
        self.board.snapshot().status.balloon.clone()
    }
}
