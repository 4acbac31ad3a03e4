//! Keeps each device's traps in line with the policy.

use ringfence_policies::{Key, Maps, Policy, Trapping};

use super::Domains;
use crate::iommu::software::Nic;
use crate::iommu::{Endpoint, Refusal};

impl Endpoint {
    /// What the policy gets of this device's registers, or why it cannot have the device.
    pub(in crate::iommu) fn trapping_for(
        &self,
        policy: &Policy,
    ) -> Result<Option<Trapping>, Refusal> {
        let (name, unfit) = (format!("{} ({})", self.name, self.model), Refusal::Unfit);
        if self.hidden && !policy.definition.maps_all_ram {
            return Err(unfit(format!(
                "{name} was launched with iommu=off, which only direct-map allows"
            )));
        }
        let profile = self.trapped.as_ref().map(|trapped| trapped.trap.profile);
        let wanted = policy.trapping(profile, &name).map_err(|error| unfit(error.to_string()))?;
        let is_optional =
            policy.definition.keys.contains(&Key::Maps) && policy.settings.maps == Maps::Auto;
        match wanted.zip(self.trapped.as_ref()) {
            Some((trapping, trapped)) if trapped.can_trap(trapping) => Ok(wanted),
            Some(_) if !is_optional => Err(unfit(format!(
                "{policy} traps registers of {name}, which this engine cannot start to do now; launch the tenant with --may-trap"
            ))),
            _ => Ok(None),
        }
    }
}

impl Domains {
    pub fn check_endpoints(&self, policy: &Policy) -> Result<(), Refusal> {
        self.members().try_for_each(|member| member.endpoint.trapping_for(policy).map(drop))
    }

    /// Only a frontend queues maps, so no other guest pays for trapped doorbells.
    pub fn retrap(&mut self, policy: &Policy, has_frontend: bool) -> Result<(), Refusal> {
        for group in 0..self.groups.len() {
            for index in 0..self.groups[group].members.len() {
                let endpoint = self.groups[group].members[index].endpoint.clone();
                let wanted = endpoint.trapping_for(policy)?;
                let wanted = wanted.filter(|it| has_frontend || *it == Trapping::Registers);
                let Some(trapped) = endpoint.trapped.filter(|it| it.trapping() != wanted) else {
                    continue;
                };
                self.with_nic(endpoint.id, |nic, lender| nic.stop(lender));
                let unfit = |error| {
                    Refusal::Unfit(format!(
                        "cannot route the interrupts of {}: {error}",
                        endpoint.name
                    ))
                };
                trapped.set_trapping(wanted).map_err(unfit)?;
                self.groups[group].members[index].nic =
                    (wanted == Some(Trapping::Registers)).then(|| {
                        Nic::new(
                            &endpoint.name,
                            trapped.trap.clone(),
                            self.groups[group].shadow_area(index),
                        )
                    });
            }
        }
        Ok(())
    }

    pub fn has_bypass_domain(&self) -> bool {
        self.domains.values().any(|domain| domain.bypass)
    }

    /// Whether nothing of a policy is left in the host IOMMU but this many pages of coherent memory.
    pub fn holds_only(&self, pages: u64) -> bool {
        let mappings = self.domains.values().flat_map(|domain| domain.mappings.iter());
        let held: u64 =
            mappings.map(|it| (it.last - it.first) / ringfence_policies::PAGE_SIZE + 1).sum();
        held <= pages
            && self.domains.values().all(|domain| !domain.bypass && domain.ordering.is_empty())
            && self.groups.iter().all(|group| !group.memory.grants.has_table())
    }
}
