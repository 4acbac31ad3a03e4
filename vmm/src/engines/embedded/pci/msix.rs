//! The MSI-X control register and table. The guest's messages never reach a real device.

use std::io;
use std::sync::Arc;

use ringfence_backend::guest_warn;
use ringfence_backend::pci::registers::{MsixLayout, copy_overlap};
use ringfence_backend::pci::{Irq, PciFunction};
use zerocopy::IntoBytes;

use super::vector::{self, Vector};
use crate::engines::embedded::vm::{Message, Vm};

// A bit of the control register's upper byte.
const ENABLE: u8 = 0x80;
const MASK_ALL: u8 = 0x40;

pub struct Msix {
    capability: u16,
    control: u8,
    /// Address low, address high, data and mask.
    table: Vec<[u32; 4]>,
    vectors: Vec<Vector>,
    /// The function signals the first so many. It has none while MSI-X is off.
    connected: usize,
}

impl Msix {
    pub fn new(vm: &Arc<Vm>, layout: &MsixLayout) -> io::Result<Self> {
        Ok(Self {
            capability: layout.capability,
            control: ((layout.vectors - 1) >> 8) as u8,
            table: vec![[0, 0, 0, 1]; layout.vectors.into()],
            vectors: Vector::several(vm, layout.vectors)?,
            connected: 0,
        })
    }

    /// The capability's place in config space, and the table.
    pub fn save(&self) -> (u16, Vec<[u32; 4]>) {
        (self.capability, self.table.clone())
    }

    /// Call it before MSI-X is turned on.
    pub fn load(&mut self, table: &[[u32; 4]]) {
        self.table.iter_mut().zip(table).for_each(|(entry, saved)| *entry = *saved);
    }

    pub fn is_enabled(&self) -> bool {
        self.control & ENABLE != 0
    }

    /// Call it when MSI-X has been turned on. A real device needs one vector to turn its own on.
    pub fn connect(&mut self, function: &dyn PciFunction) {
        let all = if function.has_scarce_vectors() { 1 } else { self.vectors.len() };
        self.connected = 0;
        self.connect_up_to(all.max(self.in_use()), function);
    }

    /// Call it when the table has changed.
    pub fn connect_more(&mut self, function: &dyn PciFunction) {
        if self.is_enabled() && self.connected > 0 {
            self.connect_up_to(self.in_use(), function);
        }
    }

    /// Counts the vectors up to the last one that is unmasked.
    fn in_use(&self) -> usize {
        let last = self.table[self.connected..].iter().rposition(|[.., mask]| mask & 1 == 0);
        self.connected + last.map_or(0, |index| index + 1)
    }

    fn connect_up_to(&mut self, end: usize, function: &dyn PciFunction) {
        if end == self.connected {
            return;
        }
        let first = std::mem::replace(&mut self.connected, end);
        let connected = vector::triggers(&self.vectors[first..end])
            .and_then(|triggers| function.connect_irqs(Irq::MsiX, first as u32, triggers));
        if let Err(error) = connected {
            guest_warn!("the host cannot give a device {end} MSI-X vectors: {error}");
        }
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
        self.connected *= usize::from(self.is_enabled());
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
