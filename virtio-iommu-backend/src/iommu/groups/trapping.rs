//! Which of a device's registers a policy traps.

use ringfence_policies::{Maps, Policy, Trapping};

use super::Endpoint;
use crate::iommu::Refusal;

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
        let is_optional = policy.definition.can_queue_maps && policy.settings.maps == Maps::Auto;
        let Some((wanted, trapped)) = wanted.zip(self.trapped.as_ref()) else { return Ok(None) };
        match trapped.within_reach(wanted) {
            possible if is_optional || possible == Some(wanted) => Ok(possible),
            _ => Err(unfit(format!(
                "{policy} traps registers of {name}, which this engine cannot start to do now; launch the tenant with --may-trap"
            ))),
        }
    }
}
