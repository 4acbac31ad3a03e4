//! The config space of an emulated function.

use super::registers::*;

const SIZE: usize = EXTENDED as usize;

#[derive(Clone)]
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
    /// The pointer that the next capability is linked from, and where it will stand.
    next_link: u16,
    next_capability: u16,
}

impl ConfigSpace {
    /// `class` has the class, subclass and interface, from the high byte down.
    pub fn new(vendor: u16, device: u16, class: u32) -> Self {
        let mut space = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            next_link: FIRST_CAPABILITY,
            next_capability: 0x40,
        };
        let ids = (u32::from(device) << 16 | u32::from(vendor)).to_le_bytes();
        space.define(0x00, &ids, &[]);
        space.define(COMMAND, &[], &(COMMAND_MEMORY | COMMAND_BUS_MASTER).to_le_bytes());
        space.define(0x08, &(class << 8 | 1).to_le_bytes(), &[]);
        space.define(0x2c, &ids, &[]);
        space.define(INTERRUPT_LINE, &[], &[0xff]);
        space
    }

    /// Sets a register's value, and the bits of it that the guest can change.
    pub fn define(&mut self, offset: u16, value: &[u8], writable: &[u8]) {
        copy_overlap(&mut self.bytes, 0, value, offset);
        copy_overlap(&mut self.writable, 0, writable, offset);
    }

    /// Makes BAR 0 a 64-bit memory BAR of a power-of-two size.
    pub fn define_bar(&mut self, size: u64) {
        self.define(BAR0, &BAR_64_BIT.to_le_bytes(), &(!(size - 1)).to_le_bytes());
    }

    /// Makes a BAR one of I/O ports, of a power-of-two size.
    pub fn define_port_bar(&mut self, index: u8, size: u32) {
        let register = BAR0 + 4 * u16::from(index);
        self.define(register, &BAR_IO.to_le_bytes(), &(!(size - 1)).to_le_bytes());
        self.writable[usize::from(COMMAND)] |= COMMAND_IO as u8;
    }

    /// `body` and `writable` start after the id and the link. Returns the capability's offset.
    pub fn add_capability(&mut self, id: u8, body: &[u8], writable: &[u8]) -> u16 {
        let offset = self.next_capability;
        self.define(STATUS, &STATUS_CAPABILITIES.to_le_bytes(), &[]);
        self.define(self.next_link, &[offset as u8], &[]);
        self.define(offset, &[id], &[]);
        self.define(offset + 2, body, writable);
        self.next_link = offset + 1;
        self.next_capability = (offset + 2 + body.len() as u16).next_multiple_of(4);
        offset
    }

    pub fn read(&self, offset: u16, data: &mut [u8]) {
        data.fill(0);
        copy_overlap(data, offset, &self.bytes, 0);
    }

    pub fn write(&mut self, offset: u16, data: &[u8]) {
        let registers = self.bytes.iter_mut().zip(self.writable).skip(offset.into());
        for ((byte, writable), new) in registers.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
    }
}
