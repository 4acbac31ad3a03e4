//! Which policy a guest gets, given what it can do.

use crate::{Invalidation, Limits, Policy, catalog};

const STOCK: &str = "the guest uses the stock virtio_iommu driver, not ringfence.ko";
const STOCK_DEFERS: &str =
    "the guest uses the stock virtio_iommu driver, and its command line has iommu.strict off";
const TOO_OLD: &str = "the guest's ringfence.ko is too old for this policy";
const GUESSES: &str =
    "the guest's ringfence.ko has no table of drivers, so some of them get wrong bytes; upgrade it";

/// What drives the IOMMU inside the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guest {
    NoDriver,
    /// A driver of plain virtio-iommu, whose command line says when it unmaps.
    Stock(Invalidation),
    /// `ringfence.ko`.
    Frontend {
        /// Bit n says that it can run the policy with wire id n.
        policies: u32,
        /// Whether its `bounce` copies only what is known to be safe to copy.
        knows_drivers: bool,
    },
}

impl Guest {
    fn can_run(self, policy: &Policy) -> bool {
        match self {
            Self::NoDriver => policy.maps_all_ram(),
            Self::Stock(invalidation) => {
                *policy.definition == catalog::VIRTIO_SPEC
                    && policy.settings.invalidation == invalidation
            }
            Self::Frontend { policies, knows_drivers } => {
                policies >> policy.definition.wire_id & 1 == 1 && (policy.is_named || knows_drivers)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InForce {
    /// `None` while DMA is blocked.
    pub policy: Option<Policy>,
    /// Why that is not the requested policy.
    pub reason: Option<&'static str>,
}

impl InForce {
    pub fn as_requested(policy: &Policy) -> Self {
        Self { policy: Some(Policy { is_named: true, ..policy.clone() }), reason: None }
    }
}

impl Policy {
    /// What this guest's frontend lacks of a policy that it runs all the same.
    pub fn shortfall_of(&self, guest: Guest) -> Option<&'static str> {
        let guesses = matches!(guest, Guest::Frontend { knows_drivers: false, .. });
        (guesses && self.definition.copies()).then_some(GUESSES)
    }

    /// In place of a policy that was named, a guest gets another only if that stops the same faults.
    pub fn in_force_for(&self, guest: Guest, limits: &Limits) -> InForce {
        if guest.can_run(self) {
            return InForce::as_requested(self);
        }
        let mut policy = Policy::new(&catalog::VIRTIO_SPEC);
        policy.settings.max_pinned = self.settings.max_pinned;
        policy.settings.poll = self.settings.poll;
        policy.settings.on_fault = self.settings.on_fault;
        if let Guest::Stock(invalidation) = guest {
            policy.settings.invalidation = invalidation;
        }
        let acceptable = guest.can_run(&policy)
            && limits.allows(policy.definition)
            && (!self.is_named || policy.definition.stops_all_that(self.definition));
        InForce {
            policy: acceptable.then_some(policy),
            reason: Some(match guest {
                Guest::NoDriver => "waiting for the guest to load ringfence.ko",
                Guest::Stock(Invalidation::Deferred)
                    if self.settings.invalidation == Invalidation::Strict =>
                {
                    STOCK_DEFERS
                }
                Guest::Stock(_) => STOCK,
                Guest::Frontend { .. } => TOO_OLD,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRICT: Guest = Guest::Stock(Invalidation::Strict);
    const LAZY: Guest = Guest::Stock(Invalidation::Deferred);

    fn frontend(policies: u32, knows_drivers: bool) -> Guest {
        Guest::Frontend { policies, knows_drivers }
    }

    /// An empty text is the default.
    fn in_force(policy: &str, guest: Guest) -> (String, Option<&'static str>) {
        let policy = if policy.is_empty() { Policy::default() } else { policy.parse().unwrap() };
        let InForce { policy, reason } = policy.in_force_for(guest, &Limits::default());
        (policy.map_or("blocked".into(), |policy| policy.to_string()), reason)
    }

    #[test]
    fn without_a_driver_only_direct_map_lets_dma_through() {
        assert_eq!(in_force("direct-map", Guest::NoDriver), ("direct-map".into(), None));
        for policy in ["persistent", ""] {
            assert_eq!(in_force(policy, Guest::NoDriver).0, "blocked");
        }
    }

    #[test]
    fn no_guest_falls_back_to_a_policy_that_the_limits_leave_out() {
        let limits = Limits { policies: Some(vec![&catalog::DEFAULT]), ..Limits::default() };
        assert_eq!(Policy::default().in_force_for(STRICT, &limits).policy, None);
    }

    #[test]
    fn each_guest_gets_the_policy_or_single_use_or_nothing() {
        for (policy, guest, expected, reason) in [
            ("", frontend(!0, true), "bounce", None),
            ("", frontend(!0, false), "single-use", Some(TOO_OLD)),
            ("", STRICT, "single-use", Some(STOCK)),
            ("", LAZY, "single-use,invalidation=deferred", Some(STOCK_DEFERS)),
            ("bounce", frontend(!0, false), "bounce", None),
            ("bounce", STRICT, "blocked", Some(STOCK)),
            ("software", STRICT, "blocked", Some(STOCK)),
            ("single-use", STRICT, "single-use", None),
            ("single-use", LAZY, "single-use,invalidation=deferred", Some(STOCK_DEFERS)),
            ("single-use,invalidation=deferred", LAZY, "single-use,invalidation=deferred", None),
            ("single-use,invalidation=deferred", STRICT, "single-use", Some(STOCK)),
            ("persistent,max_pinned=8M", STRICT, "single-use,max_pinned=8M", Some(STOCK)),
            ("shared,max_pinned=8M", frontend(3, true), "single-use,max_pinned=8M", Some(TOO_OLD)),
            ("shared", frontend(0b1001, true), "blocked", Some(TOO_OLD)),
        ] {
            assert_eq!(in_force(policy, guest), (expected.into(), reason), "{policy} {guest:?}");
        }
    }
}
