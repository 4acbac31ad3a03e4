//! Keeps each device's traps in line with the policy.

use ringfence_policies::{Key, Maps, Policy, Trapping};

use super::{Endpoint, Group};
use crate::iommu::Refusal;
use crate::iommu::software::Nic;

impl Endpoint {
    /// What the policy gets of this device's registers, or why it cannot have the device.
    pub(in crate::iommu) fn trapping_for(
        &self,
        policy: &Policy,
    ) -> Result<Option<Trapping>, Refusal> {
        let (name, unfit) = (format!("{} ({})", self.name, self.model), Refusal::Unfit);
        if self.hidden && !policy.maps_all_ram() {
            return Err(unfit(format!(
                "{name} was launched with iommu=off, which only direct-map allows"
            )));
        }
        let profile = self.trapped.as_ref().map(|trapped| trapped.trap.profile);
        let wanted = policy.trapping(profile, &name).map_err(|error| unfit(error.to_string()))?;
        let is_optional =
            policy.definition.keys.contains(&Key::Maps) && policy.settings.maps == Maps::Auto;
        let Some((wanted, trapped)) = wanted.zip(self.trapped.as_ref()) else { return Ok(None) };
        match trapped.within_reach(wanted) {
            possible if is_optional || possible == Some(wanted) => Ok(possible),
            _ => Err(unfit(format!(
                "{policy} traps registers of {name}, which this engine cannot start to do now; launch the tenant with --may-trap"
            ))),
        }
    }
}

impl Group {
    /// The member's checked queues must have been stopped.
    pub fn set_trapping(&mut self, member: usize, wanted: Option<Trapping>) -> Result<(), Refusal> {
        let Endpoint { name, trapped: Some(trapped), .. } = &self.members[member].endpoint else {
            return Ok(());
        };
        trapped.set_trapping(wanted).map_err(|error| {
            Refusal::Unfit(format!("cannot route the interrupts of {name}: {error}"))
        })?;
        let checked = || Nic::new(name, trapped.trap.clone(), self.shadow_area(member));
        self.members[member].nic = (wanted == Some(Trapping::Registers)).then(checked);
        Ok(())
    }
}
