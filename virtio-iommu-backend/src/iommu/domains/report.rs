//! What the domains contribute to status.

use std::ops::Range;

use super::Domains;
use crate::iommu::groups::View;
use crate::iommu::status::{DeviceStatus, Dma};

impl Domains {
    pub fn halted(&self) -> Option<&str> {
        self.halted.as_deref()
    }

    pub fn host_mappings(&self) -> u64 {
        self.groups.iter().map(|group| group.container.mappings()).sum()
    }

    /// The guest-physical ranges that some device can reach. They may overlap.
    pub fn reachable(&self) -> Vec<Range<u64>> {
        let mappings = self.groups.iter().flat_map(|group| self.mappings_of(group.view));
        let accessible = mappings.filter(|mapping| mapping.access.read || mapping.access.write);
        accessible.map(|mapping| mapping.target()).collect()
    }

    pub fn devices(&self) -> Vec<DeviceStatus> {
        let mut devices = Vec::new();
        for group in &self.groups {
            for member in &group.members {
                let id = member.endpoint.id;
                devices.push(DeviceStatus {
                    host_address: member.endpoint.name.clone(),
                    guest_address: format!(
                        "0000:{:02x}:{:02x}.{}",
                        id >> 8,
                        id >> 3 & 0x1f,
                        id & 7
                    ),
                    domain: member.domain,
                    dma: match group.view {
                        view if view != self.view_for(member) => Dma::Blocked,
                        View::Blocked => Dma::Blocked,
                        View::AllRam => Dma::AllRam,
                        View::Domain(_) => Dma::Translated,
                    },
                });
            }
        }
        devices
    }
}
