//! How much of a device's registers a policy has to see.

use crate::nic::{PROFILES, Profile, Role};
use crate::{Maps, PAGE_SIZE, POLICIES, Policy, Reach, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trapping {
    /// Only the doorbells of receive queues trap.
    ReceiveDoorbells,
    /// Only the doorbells of transmit queues trap.
    TransmitDoorbells,
    /// The pages of the doorbells, so that queued maps are applied first.
    Doorbells,
    /// All but the profile's direct pages, so that every descriptor is checked.
    Registers,
}

impl Trapping {
    /// Whether maps for such a queue may wait for its doorbell.
    pub fn orders(self, role: Role) -> bool {
        match self {
            Self::ReceiveDoorbells => role != Role::Transmit,
            Self::TransmitDoorbells => role == Role::Transmit,
            Self::Doorbells => true,
            Self::Registers => false,
        }
    }

    /// Whether it traps all that the other does.
    pub fn covers(self, other: Self) -> bool {
        self == other
            || self == Self::Registers
            || self == Self::Doorbells && other != Self::Registers
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{policy} needs a profile of {device}, and has them only for {}; use one of: {}",
    PROFILES.iter().map(|profile| profile.name).collect::<Vec<_>>().join(", "),
    POLICIES.iter().filter(|it| it.reach != Reach::Checked).map(|it| it.name).collect::<Vec<_>>().join(", ")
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
        if self.definition.reach == Reach::Checked {
            let trapping = profile.map(|_| Some(Trapping::Registers));
            return trapping
                .ok_or_else(|| NoProfile { policy: self.name(), device: device.into() });
        }
        let Some(profile) = profile.filter(|_| self.definition.can_queue_maps) else {
            return Ok(None);
        };
        // Transmit buffers then mostly find their pages mapped, so their doorbell would add exits.
        let takes_back = self.definition.takes_back_unmaps && self.defers_unmaps();
        Ok(match self.settings.maps {
            Maps::Auto if !profile.orders_maps || !self.chooses_doorbells() => None,
            // With pages kept for reuse, a map is rare until the load shows otherwise.
            Maps::Auto if self.definition.keeps_pages => None,
            Maps::Auto if takes_back => Some(Trapping::ReceiveDoorbells),
            Maps::Auto | Maps::Doorbell => Some(Trapping::Doorbells),
            Maps::Receive => Some(Trapping::ReceiveDoorbells),
            Maps::Immediate => None,
        })
    }

    /// Whether the load may decide which doorbells trap.
    pub fn chooses_doorbells(&self) -> bool {
        let Settings { maps, poll, granule, .. } = self.settings;
        // A polled map costs no exit, and a large granule is more than a queue has credit for.
        let can_save_exits = poll.is_none() && granule == PAGE_SIZE;
        self.definition.can_queue_maps && maps == Maps::Auto && can_save_exits
    }
}

#[test]
fn only_software_insists_on_a_profile() {
    let trapping = |policy: &str, profile| policy.parse::<Policy>().unwrap().trapping(profile, "X");
    let igb = Profile::find(0x8086, 0x10c9);
    assert_eq!(trapping("software", igb), Ok(Some(Trapping::Registers)));
    assert_eq!(trapping("shared,maps=doorbell", igb), Ok(Some(Trapping::Doorbells)));
    assert_eq!(trapping("shared,invalidation=deferred", igb), Ok(Some(Trapping::ReceiveDoorbells)));
    for (policy, profile) in [
        ("shared,maps=doorbell", None),
        ("shared,maps=immediate", igb),
        ("shared,poll=1ms", igb),
        ("persistent", igb),
        ("bounce", igb),
    ] {
        assert_eq!(trapping(policy, profile), Ok(None), "{policy}");
    }
    let refusal = trapping("software", None).unwrap_err().to_string();
    assert!(
        refusal.contains("profile of X") && refusal.contains("persistent, bounce"),
        "{refusal}"
    );
}
