//! The frontend's word on which driver a device has, and on that driver's row in its table.

use ringfence_policies::{BufferKind, Copying};

use crate::iommu::wire;

#[derive(Clone)]
pub struct Driver {
    pub name: String,
    pub row: Copying,
}

/// Up to the first zero. The bytes are the guest's, so nothing but printable ASCII passes.
fn text(bytes: &[u8]) -> String {
    let printable = |&byte: &u8| if (b' '..=b'~').contains(&byte) { byte.into() } else { '?' };
    bytes.iter().take_while(|&&byte| byte != 0).map(printable).collect()
}

impl Driver {
    /// `None` if the device has no driver now.
    pub fn from_report(report: &wire::Driver) -> Option<Self> {
        let name = text(&report.name);
        let row = Copying {
            copied: BufferKind::from_bits(report.copied),
            in_place: BufferKind::from_bits(report.in_place & !report.copied),
            reason: text(report.reason.as_flattened()),
            maps_in_place: report.maps_in_place,
        };
        (!name.is_empty()).then_some(Self { name, row })
    }
}
