//! Which NUMA nodes a tenant is on, and whether those are its devices'.

use std::collections::BTreeMap;
use std::io;

use ringfence_backend::backing;
use ringfence_backend::iommu::status::DeviceStatus;
use ringfence_backend::ram::GuestRam;

use super::status::NumaStatus;
use crate::config::Pinning;
use crate::host::numa::{self, Cpus};

const SAMPLED_PAGES: u64 = 512;
/// A few pages are elsewhere even on a tenant that is in the right place.
const ENOUGH_PERCENT: u32 = 90;

pub struct Locality {
    nodes: BTreeMap<u32, Cpus>,
    pinning: Pinning,
}

impl Locality {
    /// `None` on a host with one node. Call it before the sandbox closes.
    pub fn new(pinning: Pinning) -> Option<Self> {
        Some(Self { nodes: numa::nodes(), pinning }).filter(|it| it.nodes.len() > 1)
    }

    pub fn measure(&self, ram: &GuestRam, vcpus: u16) -> io::Result<NumaStatus> {
        let (samples, unpinned) = (backing::sample_nodes(ram, SAMPLED_PAGES)?, numa::own_cpus()?);
        let percent_on = |node: &u32| {
            let count = samples.iter().filter(|it| *it == node).count();
            (count > 0)
                .then(|| (*node, (100.0 * count as f64 / samples.len() as f64).round() as u32))
        };
        let of_vcpu = |vcpu| self.pinning.get(&vcpu).unwrap_or(&unpinned);
        let has_vcpu = |cpus: &Cpus| (0..vcpus.into()).any(|vcpu| !of_vcpu(vcpu).is_disjoint(cpus));
        Ok(NumaStatus {
            ram_percent: self.nodes.keys().filter_map(percent_on).collect(),
            vcpu_nodes: self
                .nodes
                .iter()
                .filter(|(_, cpus)| has_vcpu(cpus))
                .map(|(node, _)| *node)
                .collect(),
            remote_devices: Vec::new(),
        })
    }
}

impl NumaStatus {
    /// Notes the devices whose node lacks some of the RAM or the vCPUs.
    pub(super) fn beside(self, devices: &[DeviceStatus]) -> Self {
        let has_ram = |node| {
            self.ram_percent.is_empty() || self.ram_percent.get(&node) >= Some(&ENOUGH_PERCENT)
        };
        let is_remote = |it: &&DeviceStatus| {
            it.numa_node
                .is_some_and(|node| !has_ram(node) || self.vcpu_nodes.iter().any(|it| *it != node))
        };
        Self {
            remote_devices: devices
                .iter()
                .filter(is_remote)
                .map(|it| it.host_address.clone())
                .collect(),
            ..self
        }
    }
}
