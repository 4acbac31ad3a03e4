//! The MSI-X control register and table. The guest's messages never reach a real device.

use std::io;
use std::sync::Arc;

use ringfence_backend::pci::registers::{MsixLayout, copy_overlap};
use vmm_sys_util::eventfd::EventFd;
use zerocopy::IntoBytes;

use super::vector::{self, Vector};
use crate::embedded::vm::{Message, Vm};

// In the upper byte of the control register.
const ENABLE: u8 = 0x80;
const MASK_ALL: u8 = 0x40;

pub struct Msix {
    capability: u16,
    control: u8,
    /// Address low, address high, data and mask.
    table: Vec<[u32; 4]>,
    vectors: Vec<Vector>,
}

impl Msix {
    pub fn new(vm: &Arc<Vm>, layout: &MsixLayout) -> io::Result<Self> {
        Ok(Self {
            capability: layout.capability,
            control: ((layout.vectors - 1) >> 8) as u8,
            table: vec![[0, 0, 0, 1]; layout.vectors.into()],
            vectors: Vector::several(vm, layout.vectors)?,
        })
    }

    /// The vectors in use: all of them, or none.
    pub fn enabled(&self) -> usize {
        if self.control & ENABLE != 0 { self.vectors.len() } else { 0 }
    }

    pub fn triggers(&self) -> io::Result<Vec<EventFd>> {
        vector::triggers(&self.vectors)
    }

    pub fn read_config(&self, offset: u16, data: &mut [u8]) {
        copy_overlap(data, offset, &[self.control], self.capability + 3);
    }

    /// Returns whether the write was to this capability.
    pub fn write_config(&mut self, offset: u16, data: &[u8]) -> bool {
        if offset & !3 != self.capability {
            return false;
        }
        let mut written = [self.control];
        copy_overlap(&mut written, self.capability + 3, data, offset);
        self.control = self.control & !(ENABLE | MASK_ALL) | written[0] & (ENABLE | MASK_ALL);
        (0..self.vectors.len()).for_each(|index| self.apply(index));
        true
    }

    fn apply(&mut self, index: usize) {
        let [low, high, data, mask] = self.table[index];
        let live = self.control & (ENABLE | MASK_ALL) == ENABLE && mask & 1 == 0;
        let address = u64::from(high) << 32 | u64::from(low);
        self.vectors[index].set(live.then_some(Message { address, data }));
    }

    /// `offset` is within the table.
    pub fn read_table(&self, offset: u64, data: &mut [u8]) {
        copy_overlap(data, offset as u16, self.table.as_bytes(), 0);
    }

    /// `offset` is within the table.
    pub fn write_table(&mut self, offset: u64, data: &[u8]) {
        let (index, within) = (offset / MsixLayout::ENTRY_SIZE, offset % MsixLayout::ENTRY_SIZE);
        copy_overlap(self.table[index as usize].as_mut_bytes(), 0, data, within as u16);
        self.apply(index as usize);
    }

    pub fn read_pending(&self, offset: u64, data: &mut [u8]) {
        let mut groups = self.vectors.chunks(8).skip(offset as usize);
        data.fill_with(|| {
            let group = groups.next().unwrap_or_default().iter().rev();
            group.fold(0, |bits, vector| bits << 1 | u8::from(vector.is_pending()))
        });
    }
}
