//! Whether a policy fits a host, and how much its caches may then keep.

use std::fmt;

use crate::options::format_size;
use crate::{Allocator, PAGE_SIZE, Policy};

/// Enough for a NIC's rings and posted buffers.
const WORKING_SET: u64 = 16 << 20;
/// The frontend maps its pools for copies in pieces of this size.
const POOL_MAPPING: u64 = 64 << 10;

/// What the host can give one tenant.
#[derive(Clone, Copy, Debug)]
pub struct HostResources {
    /// Bytes that the process may pin, if there is a limit.
    pub memlock: Option<u64>,
    /// That of `[limits]`.
    pub max_pinned: Option<u64>,
    /// Mappings that one address space can hold.
    pub mappings: u32,
    /// At least one. A page is charged once for each one that maps it.
    pub address_spaces: u32,
    pub address_bits: u32,
}

/// The bytes above which a map is refused, and what says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PinLimit {
    pub bytes: u64,
    pub by: PinLimiter,
}

/// Of equal limits, the first is the one that binds.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize, serde::Serialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum PinLimiter {
    Memlock,
    Limits,
    Policy,
}

impl fmt::Display for PinLimiter {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Memlock => "the memlock limit",
            Self::Limits => "max_pinned in [limits]",
            Self::Policy => "max_pinned",
        })
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FitError {
    #[error(
        "{policy} needs to pin {}, but the memlock limit is {}; raise it with `ulimit -l {}` or systemd's LimitMEMLOCK=",
        format_size(*needed), format_size(*limit), needed.div_ceil(1024)
    )]
    Memlock { policy: &'static str, needed: u64, limit: u64 },
    #[error(
        "{policy} pins all RAM and needs {}, but {} is {}; raise it or choose another policy",
        format_size(*needed), limit.by, format_size(limit.bytes)
    )]
    MaxPinned { policy: &'static str, needed: u64, limit: PinLimit },
    #[error("granule=2M needs to pin {}; raise {by}, or use granule=4K", format_size(*needed))]
    Granule { needed: u64, by: PinLimiter },
    #[error(
        "allocator=kmalloc needs {needed} address bits for this much RAM, but the host IOMMU has {available}; use allocator=magazines"
    )]
    AddressWidth { needed: u32, available: u32 },
}

impl Policy {
    /// `ram_end` is the guest-physical address past the last of the guest's `ram` bytes.
    pub fn check_fit(&self, host: &HostResources, ram: u64, ram_end: u64) -> Result<(), FitError> {
        let policy = self.name();
        let all_ram = if self.maps_all_ram() { ram } else { 0 };
        let floor = all_ram.saturating_add(WORKING_SET).saturating_mul(host.address_spaces.into());
        let chosen = self.pin_limit(&HostResources { memlock: None, ..*host });
        if let Some(limit) = chosen.filter(|limit| limit.bytes < floor) {
            if all_ram > 0 {
                return Err(FitError::MaxPinned { policy, needed: floor, limit });
            } else if self.settings.granule > PAGE_SIZE {
                return Err(FitError::Granule { needed: floor, by: limit.by });
            }
        }
        let needed =
            self.settings.max_pinned.unwrap_or(floor).min(host.max_pinned.unwrap_or(u64::MAX));
        if let Some(limit) = host.memlock.filter(|&limit| limit < needed) {
            return Err(FitError::Memlock { policy, needed, limit });
        }

        // A byte of RAM stands for a page, above the windows and at or above 1 TiB.
        let needed = (u64::BITS - ram_end.saturating_sub(1).leading_zeros()).max(28) + 13;
        if self.settings.allocator == Allocator::Kmalloc && needed > host.address_bits {
            return Err(FitError::AddressWidth { needed, available: host.address_bits });
        }
        Ok(())
    }

    /// The one that binds.
    pub fn pin_limit(&self, host: &HostResources) -> Option<PinLimit> {
        let all = [
            (host.memlock, PinLimiter::Memlock),
            (host.max_pinned, PinLimiter::Limits),
            (self.settings.max_pinned, PinLimiter::Policy),
        ];
        all.into_iter().filter_map(|(bytes, by)| Some(PinLimit { bytes: bytes?, by })).min()
    }

    /// What one domain may keep mapped, so that it evicts before the host refuses a map.
    pub fn most_granules(&self, host: &HostResources) -> u32 {
        let limit = self.pin_limit(host).map_or(u64::MAX, |limit| limit.bytes);
        let pinnable = limit / u64::from(host.address_spaces);
        let per_mapping = match self.definition.copies() {
            true => (POOL_MAPPING / self.settings.granule).max(1) as u32,
            false => 1,
        };
        let mappable = host.mappings.saturating_mul(per_mapping);
        let room = (pinnable / self.settings.granule).min(mappable.into()) as u32;
        // A quarter is left for rings and for evictions that wait for their flush.
        (room - room / 4).max(1)
    }

    /// How many of those may be idle.
    pub fn cache_granules(&self, host: &HostResources) -> u32 {
        self.settings.cap.clamp(1, self.most_granules(host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAM: u64 = 512 << 20;

    fn host(memlock: Option<u64>, address_bits: u32) -> HostResources {
        HostResources {
            memlock,
            max_pinned: None,
            mappings: 65_535,
            address_spaces: 2,
            address_bits,
        }
    }

    fn fit(policy: &str, host: HostResources) -> Result<(), FitError> {
        policy.parse::<Policy>().unwrap().check_fit(&host, RAM, RAM)
    }

    #[test]
    fn direct_map_needs_all_ram_for_each_address_space() {
        assert!(fit("persistent", host(Some(RAM), 48)).is_ok());
        let error = fit("direct-map", host(Some(2 * RAM), 48)).unwrap_err().to_string();
        assert!(error.contains("pin 1056M") && error.contains("ulimit -l 1081344"), "{error}");
        let capped = fit("direct-map,max_pinned=1G", host(None, 48));
        assert!(matches!(capped, Err(FitError::MaxPinned { .. })));
    }

    #[test]
    fn a_low_memlock_limit_is_accepted_only_with_a_cap_below_it() {
        assert!(fit("persistent", host(Some(8 << 20), 48)).is_err());
        assert!(fit("persistent,max_pinned=8M", host(Some(8 << 20), 48)).is_ok());
        let too_few = fit("persistent,max_pinned=8M,granule=2M", host(Some(8 << 20), 48));
        assert_eq!(too_few, Err(FitError::Granule { needed: 32 << 20, by: PinLimiter::Policy }));
    }

    #[test]
    fn the_hosts_limit_binds_every_policy_and_refuses_by_name() {
        let limited = HostResources { max_pinned: Some(64 << 20), ..host(Some(RAM), 48) };
        let error = fit("direct-map,max_pinned=4G", limited).unwrap_err().to_string();
        assert!(error.contains("max_pinned in [limits] is 64M"), "{error}");
        let binds =
            |policy: &str| policy.parse::<Policy>().unwrap().pin_limit(&limited).unwrap().by;
        assert_eq!(binds("shared,max_pinned=1G"), PinLimiter::Limits);
        assert_eq!(binds("shared,max_pinned=8M"), PinLimiter::Policy);
    }

    #[test]
    fn kmalloc_needs_13_more_bits_than_ram() {
        assert!(fit("single-use,allocator=kmalloc", host(None, 42)).is_ok());
        let narrow = fit("single-use,allocator=kmalloc", host(None, 41));
        assert_eq!(narrow, Err(FitError::AddressWidth { needed: 42, available: 41 }));
    }

    #[test]
    fn the_cache_stays_below_both_host_limits() {
        let pages = |text: &str| text.parse::<Policy>().unwrap().cache_granules(&host(None, 48));
        assert_eq!(pages("persistent,cap=100"), 100);
        assert_eq!(pages("persistent,cap=131072"), 49_152);
        assert_eq!(pages("bounce,cap=1000000"), 786_420);
        assert_eq!(pages("persistent,max_pinned=8M"), 768);
        assert_eq!(pages("persistent,max_pinned=64M,granule=2M"), 12);
    }
}
