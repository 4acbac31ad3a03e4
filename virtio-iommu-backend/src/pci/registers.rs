//! The layout of config space, and ways to read it.

use std::ops::Range;

use super::PciFunction;

pub const COMMAND: u16 = 0x04;
pub const COMMAND_IO: u16 = 1;
pub const COMMAND_MEMORY: u16 = 2;
pub const COMMAND_BUS_MASTER: u16 = 4;
pub const STATUS: u16 = 0x06;
pub const STATUS_CAPABILITIES: u16 = 0x10;
pub const HEADER_TYPE: u16 = 0x0e;
pub const BAR0: u16 = 0x10;
pub const BAR_IO: u32 = 1;
pub const BAR_64_BIT: u32 = 4;
pub const BAR_PREFETCHABLE: u32 = 8;
pub const ROM: u16 = 0x30;
pub const FIRST_CAPABILITY: u16 = 0x34;
pub const INTERRUPT_LINE: u16 = 0x3c;
pub const INTERRUPT_PIN: u16 = 0x3d;
pub const EXTENDED: u16 = 0x100;
pub const CONFIG_SIZE: u16 = 0x1000;

pub const CAP_POWER: u8 = 0x01;
pub const CAP_MSI: u8 = 0x05;
pub const CAP_VENDOR: u8 = 0x09;
pub const CAP_EXPRESS: u8 = 0x10;
pub const CAP_MSIX: u8 = 0x11;

pub fn read_u32(function: &dyn PciFunction, offset: u16) -> u32 {
    let mut bytes = [0; 4];
    function.read_config(offset, &mut bytes);
    u32::from_le_bytes(bytes)
}

pub fn read_u16(function: &dyn PciFunction, offset: u16) -> u16 {
    let mut bytes = [0; 2];
    function.read_config(offset, &mut bytes);
    u16::from_le_bytes(bytes)
}

pub fn find_capability(function: &dyn PciFunction, id: u8) -> Option<u16> {
    let mut offset = read_u16(function, FIRST_CAPABILITY) & 0xfc;
    // The device's list may be a loop; config space has room for 48 entries.
    for _ in 0..48 {
        if offset < 0x40 {
            break;
        }
        let [found, next] = read_u16(function, offset).to_le_bytes();
        if found == id {
            return Some(offset);
        }
        offset = u16::from(next & 0xfc);
    }
    None
}

/// The offset and id of each extended capability. `read` gets a word of config space.
pub fn extended_capabilities(read: impl Fn(u16) -> u32) -> impl Iterator<Item = (u16, u16)> {
    let first = (EXTENDED, read(EXTENDED));
    let next = move |&(_, header): &(u16, u32)| {
        let offset = (header >> 20) as u16 & !3;
        (offset >= EXTENDED).then(|| (offset, read(offset)))
    };
    // The device's list may be a loop.
    let headers = std::iter::successors(Some(first), next).take(usize::from(CONFIG_SIZE) / 4);
    headers.map(|(offset, header)| (offset, header as u16))
}

/// Whether the device may mark an address as translated, which takes it past the IOMMU.
pub fn has_ats_enabled(read: impl Fn(u16) -> u32 + Copy) -> bool {
    const ATS: u16 = 0x0f;
    const ENABLE: u32 = 1 << 31;
    extended_capabilities(read).any(|(offset, id)| id == ATS && read(offset + 4) & ENABLE != 0)
}

/// Copies the bytes that two pieces of config space have in common. Each is given with its offset.
pub fn copy_overlap(to: &mut [u8], to_offset: u16, from: &[u8], from_offset: u16) {
    for (at, byte) in (usize::from(to_offset)..).zip(to) {
        if let Some(value) = at.checked_sub(from_offset.into()).and_then(|index| from.get(index)) {
            *byte = *value;
        }
    }
}

/// Where a function's MSI-X structures are.
#[derive(Clone, Debug)]
pub struct MsixLayout {
    pub capability: u16,
    pub vectors: u16,
    /// Each as a BAR and a range of it.
    pub table: (u8, Range<u64>),
    pub pending: (u8, Range<u64>),
}

impl MsixLayout {
    pub const ENTRY_SIZE: u64 = 16;

    pub fn of(function: &dyn PciFunction) -> Option<Self> {
        let capability = find_capability(function, CAP_MSIX)?;
        let vectors = (read_u16(function, capability + 2) & 0x7ff) + 1;
        let place = |register, size| {
            let value = read_u32(function, capability + register);
            let start = u64::from(value & !7);
            (value as u8 & 7, start..start + size)
        };
        Some(Self {
            capability,
            vectors,
            table: place(4, u64::from(vectors) * Self::ENTRY_SIZE),
            pending: place(8, u64::from(vectors).div_ceil(64) * 8),
        })
    }
}
