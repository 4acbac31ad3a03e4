//! Which policy a guest gets, given what it can do.

use crate::{Definition, Policy, catalog};

/// What drives the IOMMU inside the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guest {
    NoDriver,
    /// A driver of plain virtio-iommu.
    Stock,
    /// `ringfence.ko`. Bit n of `policies` says that it can run the policy with wire id n.
    Frontend {
        policies: u32,
    },
}

impl Guest {
    fn can_run(self, definition: &Definition) -> bool {
        match self {
            Self::NoDriver => definition.maps_all_ram,
            Self::Stock => *definition == catalog::VIRTIO_SPEC,
            Self::Frontend { policies } => policies >> definition.wire_id & 1 == 1,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InForce {
    /// `None` while DMA is blocked.
    pub policy: Option<Policy>,
    /// Why that is not the requested policy.
    pub reason: Option<&'static str>,
}

impl Policy {
    /// A guest gets another policy only if that stops every fault that this one does.
    pub fn in_force_for(&self, guest: Guest) -> InForce {
        if guest.can_run(self.definition) {
            return InForce { policy: Some(self.clone()), reason: None };
        }
        let substitute = &catalog::VIRTIO_SPEC;
        let acceptable = guest.can_run(substitute) && substitute.stops_all_that(self.definition);
        let mut policy = Policy::new(substitute);
        policy.settings.max_pinned = self.settings.max_pinned;
        policy.settings.poll = self.settings.poll;
        policy.settings.on_fault = self.settings.on_fault;
        InForce {
            policy: acceptable.then_some(policy),
            reason: Some(match guest {
                Guest::NoDriver => "waiting for the guest to load ringfence.ko",
                Guest::Stock => "the guest uses the stock virtio_iommu driver, not ringfence.ko",
                Guest::Frontend { .. } => "the guest's ringfence.ko is too old for this policy",
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_force(policy: &str, guest: Guest) -> (Option<String>, bool) {
        let result = policy.parse::<Policy>().unwrap().in_force_for(guest);
        (result.policy.map(|policy| policy.to_string()), result.reason.is_some())
    }

    #[test]
    fn without_a_driver_only_direct_map_lets_dma_through() {
        assert_eq!(in_force("direct-map", Guest::NoDriver), (Some("direct-map".into()), false));
        assert_eq!(in_force("persistent", Guest::NoDriver), (None, true));
    }

    #[test]
    fn a_guest_that_lacks_the_policy_gets_single_use_with_the_same_cap_or_nothing() {
        let single_use = (Some("single-use,max_pinned=8M".into()), true);
        assert_eq!(in_force("persistent,max_pinned=8M", Guest::Stock), single_use);
        assert_eq!(
            in_force("shared,max_pinned=8M", Guest::Frontend { policies: 0b11 }),
            single_use
        );
        assert_eq!(in_force("software", Guest::Stock), (None, true));
        assert_eq!(in_force("bounce", Guest::Stock), (None, true));
        assert_eq!(in_force("shared", Guest::Frontend { policies: 0b1001 }), (None, true));
    }
}
