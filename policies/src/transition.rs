//! What a change of policy does to the buffers that are mapped.

use crate::{Copies, Hazard, PAGE_SIZE, Policy, Reach};

bitflags::bitflags! {
    /// What a mapped buffer lets its device reach. The values are the wire protocol's.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Exposure: u32 {
        /// The buffer's own bytes, or a copy of them.
        const ITSELF = 1;
        /// The rest of its pages, to read.
        const READS = 2;
        const WRITES = 4;
        /// The rest of a granule that is larger than a page.
        const GRANULE = 8;
        const RAM = 16;
        /// The rest of its pages, if its driver is not known to be safe with a copy.
        const UNCOPIED = 32;
    }
}

impl Exposure {
    pub const PAGES: Self =
        Self::ITSELF.union(Self::READS).union(Self::WRITES).union(Self::UNCOPIED);
    /// No buffer that exposes this may stay under a policy that does not.
    pub const TOO_MUCH: Self = Self::GRANULE.union(Self::RAM);
    pub const ALL: Self = Self::all();
}

/// How a guest gets from one policy to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    /// Buffers stay where they are, and no driver notices.
    Live,
    /// Some buffers expose too much. A NIC that does not give them up is restarted.
    Drain,
    /// The NICs' rings change hands, so each is restarted.
    Restart,
}

impl Policy {
    pub fn exposure(&self) -> Exposure {
        let is_wide = self.settings.granule > PAGE_SIZE && !self.definition.copies();
        let mut exposure = self.definition.exposes;
        exposure.insert(if is_wide { Exposure::GRANULE } else { Exposure::empty() });
        if self.settings.copy == Copies::All {
            exposure.remove(Exposure::UNCOPIED);
        }
        exposure
    }

    pub fn way_to(&self, next: &Self) -> Way {
        let is_checked = [self, next].map(|it| it.definition.reach == Reach::Checked);
        if is_checked[0] != is_checked[1] {
            Way::Restart
        } else if next.exposure().contains(self.exposure()) {
            Way::Live
        } else {
            Way::Drain
        }
    }

    /// A driver that keeps a buffer with any of this exposure prevents the change.
    pub fn must_go_for(&self, next: &Self) -> Exposure {
        match self.way_to(next) {
            Way::Restart => Exposure::ALL,
            _ => self.exposure().difference(next.exposure()) & Exposure::TOO_MUCH,
        }
    }

    pub(crate) fn always_stops(&self, fault: Hazard) -> bool {
        let needs_flush =
            matches!(fault, Hazard::BadDevice | Hazard::NextOwner | Hazard::SocketBytes);
        self.definition.stops.contains(&fault) && !(needs_flush && self.defers_unmaps())
    }

    pub fn protects_as_well_as(&self, other: &Self) -> bool {
        other.exposure().contains(self.exposure())
            && Hazard::ALL.iter().all(|it| self.always_stops(*it) || !other.always_stops(*it))
    }
}

#[test]
fn only_a_narrower_policy_drains_and_only_checked_descriptors_restart() {
    use Way::*;

    for (from, to, way, can_be_prevented) in [
        ("bounce", "single-use", Live, false),
        ("bounce", "bounce,granule=2M", Live, false),
        ("persistent", "shared,allocator=identity", Live, false),
        ("shared", "persistent,granule=2M", Live, false),
        ("persistent,granule=2M", "direct-map", Live, false),
        ("software", "software,max_pinned=8M,idle=1s", Live, false),
        ("bounce,copy=all", "bounce", Live, false),
        ("bounce", "recycle", Live, false),
        ("recycle", "single-use", Live, false),
        ("recycle", "bounce", Drain, false),
        ("single-use", "bounce", Drain, false),
        ("bounce", "bounce,copy=all", Drain, false),
        ("persistent,granule=2M", "persistent", Drain, true),
        ("direct-map", "persistent,granule=2M", Drain, true),
        ("bounce", "software", Restart, true),
        ("software", "direct-map", Restart, true),
        ("software", "software,cap=64", Live, false),
    ] {
        let [old, new] = [from, to].map(|it| it.parse::<Policy>().unwrap());
        let found = (old.way_to(&new), !old.must_go_for(&new).is_empty());
        assert_eq!(found, (way, can_be_prevented), "{from} -> {to}");
    }
}
