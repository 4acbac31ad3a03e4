//! The properties that PROBE reports for an endpoint.

use std::ops::RangeInclusive;

use zerocopy::IntoBytes;

use super::wire;

pub const SIZE: usize = 1024;
/// As many as the frontend keeps, and fewer than fit in a reply.
pub const MAX_HOLES: usize = 32;

const X86_MSI: RangeInclusive<u64> = 0xfee0_0000..=0xfeef_ffff;

fn length<T>() -> u16 {
    (size_of::<T>() - size_of::<wire::Property>()) as u16
}

/// `group` is its number, and the access that its queued maps may have. Only the extension has it.
pub fn properties(holes: &[RangeInclusive<u64>], group: Option<(u32, u32)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for hole in holes {
        let property = wire::ReservedMemory {
            head: wire::Property {
                r#type: wire::PROBE_T_RESV_MEM,
                length: length::<wire::ReservedMemory>(),
            },
            subtype: if *hole == X86_MSI {
                wire::RESV_MEM_T_MSI
            } else {
                wire::RESV_MEM_T_RESERVED
            },
            reserved: [0; 3],
            start: *hole.start(),
            end: *hole.end(),
        };
        bytes.extend(property.as_bytes());
    }
    if let Some((group, queued_access)) = group {
        let length = length::<wire::Group>();
        bytes.extend(
            wire::Group { r#type: wire::PROBE_T_GROUP, length, group, queued_access }.as_bytes(),
        );
    }
    bytes
}
