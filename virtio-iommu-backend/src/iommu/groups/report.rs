//! What a group contributes to status.

use ringfence_policies::{Policy, Trapping};

use super::{Driver, Group, Member, Mode};
use crate::iommu::status::{DeviceStatus, Dma, Trapped};

impl Group {
    /// `wanted` is the mode that the guest has asked for the member. The caller adds the faults, the traffic and the stopped queues.
    pub fn describe(&self, member: &Member, wanted: Mode, policy: Option<&Policy>) -> DeviceStatus {
        let (id, trap) = (member.gate.guest_address(), member.endpoint.trapped.as_ref());
        DeviceStatus {
            host_address: member.endpoint.name.clone(),
            guest_address: format!("0000:{:02x}:{:02x}.{}", id >> 8, id >> 3 & 0x1f, id & 7),
            host_iommu: self.container.host_name().into(),
            domain: member.domain,
            driver: member.driver.as_ref().map(|it| it.name.clone()),
            in_user_space: member.driver.as_ref().is_some_and(Driver::serves_a_process),
            traffic: None,
            numa_node: member.endpoint.numa_node,
            copying: policy.and_then(|it| it.copying_for(&member.driver.as_ref()?.row)),
            profile: trap.map(|trapped| trapped.trap.profile.name.into()),
            trapped: trap.and_then(|it| it.trapping()).map(|trapping| match trapping {
                Trapping::ReceiveDoorbells => Trapped::ReceiveDoorbells,
                Trapping::TransmitDoorbells | Trapping::Doorbells => Trapped::Doorbells,
                Trapping::Registers => Trapped::Registers,
            }),
            stopped_queues: Vec::new(),
            missing_vectors: member.endpoint.gate.missing_vectors(),
            faults: None,
            dma: if wanted == self.mode().name() { wanted.dma() } else { Dma::Blocked },
            kept_in_place: self.holdings.wider,
        }
    }
}
