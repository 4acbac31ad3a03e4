//! What the domains contribute to status.

use std::ops::Range;

use ringfence_policies::Trapping;

use super::Domains;
use crate::iommu::groups::View;
use crate::iommu::software::Nic;
use crate::iommu::status::{DeviceStatus, Dma, Trapped};

impl Domains {
    /// That all DMA is halted, and why.
    pub fn halt(&self) -> Option<String> {
        self.check_running().err().map(|refusal| refusal.to_string())
    }

    pub fn shows_all_ram(&self) -> bool {
        self.groups.iter().any(|group| group.view == View::AllRam)
    }

    pub fn host_mappings(&self) -> u64 {
        self.groups.iter().map(|group| group.container.mappings()).sum()
    }

    /// The guest-physical ranges that some device can reach. They may overlap.
    pub fn reachable(&self) -> Vec<Range<u64>> {
        let mappings = self.groups.iter().flat_map(|group| self.mappings_of(group.view));
        let accessible = mappings.filter(|mapping| mapping.access.read || mapping.access.write);
        let lent = self.groups.iter().flat_map(|group| group.memory.pages.reachable());
        accessible.map(|mapping| mapping.target()).chain(lent).collect()
    }

    pub fn devices(&self, hears_faults: bool) -> Vec<DeviceStatus> {
        let mut devices = Vec::new();
        for group in &self.groups {
            for member in &group.members {
                let (id, trap) = (member.endpoint.id, member.endpoint.trapped.as_ref());
                devices.push(DeviceStatus {
                    host_address: member.endpoint.name.clone(),
                    guest_address: format!(
                        "0000:{:02x}:{:02x}.{}",
                        id >> 8,
                        id >> 3 & 0x1f,
                        id & 7
                    ),
                    host_iommu: group.container.host_name().into(),
                    domain: member.domain,
                    profile: trap.map(|trapped| trapped.trap.profile.name.into()),
                    trapped: trap.and_then(|it| it.trapping()).map(|trapping| match trapping {
                        Trapping::ReceiveDoorbells => Trapped::ReceiveDoorbells,
                        Trapping::Doorbells => Trapped::Doorbells,
                        _ => Trapped::Registers,
                    }),
                    stopped_queues: member.nic.iter().flat_map(Nic::stopped_queues).collect(),
                    faults: hears_faults.then_some(member.faults),
                    dma: match group.view {
                        _ if member.quarantined => Dma::Quarantined,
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
