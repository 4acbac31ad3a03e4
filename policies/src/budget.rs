//! Whether a policy fits a host, and how much its caches may then keep.

use crate::options::format_size;
use crate::{Allocator, PAGE_SIZE, Policy};

/// Enough for a NIC's rings and posted buffers.
const WORKING_SET: u64 = 16 << 20;

/// What the host can give one tenant.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HostResources {
    /// Bytes that the process may pin, if there is a limit.
    pub memlock: Option<u64>,
    /// Mappings that one address space can hold.
    pub mappings: u32,
    /// Address spaces. A page is charged once for each one that maps it.
    pub address_spaces: u32,
    pub address_bits: u32,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FitError {
    #[error(
        "{policy} needs to pin {}, but the memlock limit is {}; raise it with `ulimit -l {}` or systemd's LimitMEMLOCK=",
        format_size(*needed), format_size(*limit), needed.div_ceil(1024)
    )]
    Memlock { policy: &'static str, needed: u64, limit: u64 },
    #[error(
        "{policy} pins all RAM and needs {}, but max_pinned is {}; raise it or choose another policy",
        format_size(*needed), format_size(*limit)
    )]
    MaxPinned { policy: &'static str, needed: u64, limit: u64 },
    #[error("granule=2M needs to pin {}; raise max_pinned, or use granule=4K", format_size(*needed))]
    Granule { needed: u64 },
    #[error(
        "allocator=kmalloc needs {needed} address bits for this much RAM, but the host IOMMU has {available}; use allocator=magazines"
    )]
    AddressWidth { needed: u32, available: u32 },
}

impl HostResources {
    pub fn new(
        memlock: Option<u64>,
        mappings: u32,
        address_spaces: u32,
        address_bits: u32,
    ) -> Self {
        Self { memlock, mappings, address_spaces: address_spaces.max(1), address_bits }
    }
}

impl Policy {
    /// `ram_end` is the guest-physical address past the last of the guest's `ram` bytes.
    pub fn check_fit(&self, host: &HostResources, ram: u64, ram_end: u64) -> Result<(), FitError> {
        let policy = self.name();
        let max_pinned = self.settings.max_pinned;
        let all_ram = if self.definition.maps_all_ram { ram } else { 0 };
        let floor = all_ram.saturating_add(WORKING_SET).saturating_mul(host.address_spaces.into());
        if let Some(limit) = max_pinned.filter(|&limit| all_ram > 0 && limit < floor) {
            return Err(FitError::MaxPinned { policy, needed: floor, limit });
        }
        if self.settings.granule > PAGE_SIZE && max_pinned.is_some_and(|limit| limit < floor) {
            return Err(FitError::Granule { needed: floor });
        }
        let needed = max_pinned.unwrap_or(floor);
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

    /// The bytes above which a map is refused.
    pub fn pin_limit(&self, host: &HostResources) -> Option<u64> {
        self.settings.max_pinned.into_iter().chain(host.memlock).min()
    }

    /// The cap of one domain's cache, lowered so that it evicts before the host refuses a map.
    pub fn cache_granules(&self, host: &HostResources) -> u32 {
        let pinnable = self.pin_limit(host).unwrap_or(u64::MAX) / u64::from(host.address_spaces);
        let room = (pinnable / self.settings.granule).min(host.mappings.into()) as u32;
        // A quarter is left for rings and for evictions that wait for their flush.
        self.settings.cap.min(room - room / 4).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAM: u64 = 512 << 20;

    fn host(memlock: Option<u64>, address_bits: u32) -> HostResources {
        HostResources::new(memlock, 65_535, 2, address_bits)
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
        assert_eq!(too_few, Err(FitError::Granule { needed: 32 << 20 }));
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
        assert_eq!(pages("persistent,max_pinned=8M"), 768);
        assert_eq!(pages("persistent,max_pinned=64M,granule=2M"), 12);
    }
}
