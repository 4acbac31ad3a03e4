//! How much of a device's registers a policy has to see.

use crate::nic::{PROFILES, Profile};
use crate::{Key, Maps, POLICIES, Policy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trapping {
    /// The pages of the doorbells, so that queued maps are applied first.
    Doorbells,
    /// All but the profile's direct pages, so that every descriptor is checked.
    Registers,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{policy} needs a profile of {device}, and has them only for {}; use one of: {}",
    PROFILES.iter().map(|profile| profile.name).collect::<Vec<_>>().join(", "),
    POLICIES.iter().filter(|it| !it.checks_descriptors).map(|it| it.name).collect::<Vec<_>>().join(", ")
)]
pub struct NoProfile {
    policy: &'static str,
    device: String,
}

impl Policy {
    /// `device` is what an error calls it.
    pub fn trapping(
        &self,
        profile: Option<&Profile>,
        device: &str,
    ) -> Result<Option<Trapping>, NoProfile> {
        if self.definition.checks_descriptors {
            let trapping = profile.map(|_| Some(Trapping::Registers));
            return trapping
                .ok_or_else(|| NoProfile { policy: self.name(), device: device.into() });
        }
        let ordered = |profile: &Profile| match self.settings.maps {
            Maps::Auto => profile.orders_maps,
            maps => maps == Maps::Doorbell,
        };
        let has_choice = self.definition.keys.contains(&Key::Maps);
        Ok((has_choice && profile.is_some_and(ordered)).then_some(Trapping::Doorbells))
    }
}

#[test]
fn only_software_insists_on_a_profile() {
    let trapping = |policy: &str, profile| policy.parse::<Policy>().unwrap().trapping(profile, "X");
    let igb = Profile::find(0x8086, 0x10c9);
    assert_eq!(trapping("software", igb), Ok(Some(Trapping::Registers)));
    assert_eq!(trapping("shared,maps=doorbell", igb), Ok(Some(Trapping::Doorbells)));
    for (policy, profile) in
        [("shared,maps=doorbell", None), ("shared,maps=immediate", igb), ("bounce", igb)]
    {
        assert_eq!(trapping(policy, profile), Ok(None), "{policy}");
    }
    let refusal = trapping("software", None).unwrap_err().to_string();
    assert!(
        refusal.contains("profile of X") && refusal.ends_with("persistent, bounce"),
        "{refusal}"
    );
}
