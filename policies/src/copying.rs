//! Which of a driver's buffers a policy copies. The frontend has the table of drivers, and reports
//! the row that applies to each device.

use serde::{Deserialize, Serialize};

use crate::{Copies, Key, Policy};

const SHARED: &str = "a process shares them with the device and never syncs";
const RECYCLED: &str = "receive pages are copied only if the driver does not recycle them, and ";

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum BufferKind {
    Transmit,
    ReceiveBuffers,
    ReceivePages,
    XdpPages,
    Reads,
    Writes,
    KernelWrites,
    /// Whatever is not listed beside it.
    Other,
    /// RDMA's registrations and AF_XDP's frames.
    Shared,
}

impl BufferKind {
    /// Those that a row of the table can name. Entry n is bit n in the wire protocol.
    pub const OF_THE_TABLE: [Self; 7] = [
        Self::Transmit,
        Self::ReceiveBuffers,
        Self::ReceivePages,
        Self::XdpPages,
        Self::Reads,
        Self::Writes,
        Self::KernelWrites,
    ];

    /// As JSON has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Transmit => "transmit",
            Self::ReceiveBuffers => "receive-buffers",
            Self::ReceivePages => "receive-pages",
            Self::XdpPages => "xdp-pages",
            Self::Reads => "reads",
            Self::Writes => "writes",
            Self::KernelWrites => "kernel-writes",
            Self::Other => "other",
            Self::Shared => "shared",
        }
    }

    pub fn from_bits(bits: u32) -> Vec<Self> {
        let all = Self::OF_THE_TABLE.into_iter().enumerate();
        all.filter_map(|(bit, kind)| (bits >> bit & 1 == 1).then_some(kind)).collect()
    }
}

/// What becomes of one device's buffers.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Copying {
    pub copied: Vec<BufferKind>,
    /// These are protected as under strict `single-use`.
    pub in_place: Vec<BufferKind>,
    /// Why those are not copied.
    pub reason: String,
    /// So far, for the device's IOMMU group.
    pub maps_in_place: u64,
}

impl Copying {
    /// Whether the driver's usual traffic is copied: that to the device, and that from it.
    fn covers(&self) -> [bool; 2] {
        use BufferKind::*;

        let has_any = |kinds: &[BufferKind]| kinds.iter().any(|it| self.copied.contains(it));
        // Pages that are recycled cost next to nothing in place.
        let recycles = self.in_place.contains(&ReceivePages);
        [has_any(&[Transmit, Writes]), recycles || has_any(&[ReceiveBuffers, ReceivePages, Reads])]
    }
}

/// What the table leaves in place of a tenant's traffic. By default, nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Uncopied {
    /// The parts of the maps, to the devices and from them.
    pub parts: [f64; 2],
    /// Whether no buffer of any device is copied.
    pub is_all: bool,
    /// Whether some device has buffers of its data path in place.
    pub is_any: bool,
}

impl Uncopied {
    /// Takes each device to be as busy as the others.
    pub fn of(devices: &[&Copying]) -> Self {
        let part = |direction: usize| {
            let uncovered = devices.iter().filter(|it| !it.covers()[direction]);
            uncovered.count() as f64 / devices.len().max(1) as f64
        };
        let is_all = !devices.is_empty() && devices.iter().all(|it| it.copied.is_empty());
        let is_any =
            devices.iter().any(|it| it.copied.is_empty() || it.in_place != [BufferKind::Other]);
        Self { parts: [0, 1].map(part), is_all, is_any }
    }
}

impl Policy {
    /// Whether it copies only what the table of drivers allows.
    pub fn copies_by_table(&self) -> bool {
        self.definition.copies() && self.settings.copy == Copies::Known
    }

    /// Whether `copy=all` would change what it copies.
    pub fn can_copy_more(&self) -> bool {
        self.copies_by_table() && self.definition.keys.contains(&Key::Copy)
    }

    /// For a driver with this row of the table. `None` if the policy copies nothing.
    pub fn copying_for(&self, row: &Copying) -> Option<Copying> {
        let Copying { mut copied, mut in_place, mut reason, maps_in_place } = row.clone();
        let is_page =
            |it: &BufferKind| matches!(it, BufferKind::ReceivePages | BufferKind::XdpPages);
        if self.definition.recycles() && copied.iter().any(is_page) {
            in_place.extend(copied.iter().copied().filter(is_page));
            copied.retain(|it| !is_page(it));
            reason.insert_str(0, RECYCLED);
        }
        in_place.push(BufferKind::Other);
        if !self.copies_by_table() {
            copied.append(&mut in_place);
            (in_place, reason) = (vec![BufferKind::Shared], SHARED.into());
        }
        self.definition.copies().then_some(Copying { copied, in_place, reason, maps_in_place })
    }
}

#[cfg(test)]
mod tests {
    use super::BufferKind::*;
    use super::*;

    fn row(copied: &[BufferKind], in_place: &[BufferKind]) -> Copying {
        let (copied, in_place) = (copied.into(), in_place.into());
        Copying { copied, in_place, reason: "why".into(), maps_in_place: 7 }
    }

    #[test]
    fn a_row_holds_under_bounce_and_copy_all_overrides_it() {
        let cxgb4vf = row(&[Transmit], &[ReceiveBuffers]);
        let under = |policy: &str| policy.parse::<Policy>().unwrap().copying_for(&cxgb4vf);
        assert_eq!(under("bounce"), Some(row(&[Transmit], &[ReceiveBuffers, Other])));
        let all = under("bounce,copy=all").unwrap();
        assert_eq!(
            (all.copied, all.in_place),
            (vec![Transmit, ReceiveBuffers, Other], vec![Shared])
        );
        assert_eq!(under("single-use"), None);
    }

    #[test]
    fn only_what_needs_a_map_for_each_transfer_counts_as_uncopied() {
        let igb = row(&[Transmit, ReceivePages], &[Other]);
        let mlx5 = row(&[Transmit], &[ReceivePages, Other]);
        let (qede, unknown) = (row(&[Transmit], &[ReceiveBuffers, Other]), row(&[], &[Other]));
        let some = |parts, is_all| Uncopied { parts, is_all, is_any: true };
        assert_eq!(Uncopied::of(&[&igb]), Uncopied::default());
        assert_eq!(Uncopied::of(&[&mlx5]), some([0.0; 2], false));
        assert_eq!(Uncopied::of(&[&mlx5, &qede]), some([0.0, 0.5], false));
        assert_eq!(Uncopied::of(&[&unknown]), some([1.0; 2], true));
    }
}
