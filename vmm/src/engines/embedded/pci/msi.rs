//! The MSI capability. The guest's messages never reach a real device.

use std::io;
use std::sync::Arc;

use ringfence_backend::pci::registers::{CAP_MSI, copy_overlap, find_capability, read_u32};
use ringfence_backend::pci::{Irq, PciFunction};
use vmm_sys_util::eventfd::EventFd;
use zerocopy::IntoBytes;

use super::vector::{self, Vector};
use crate::engines::embedded::vm::{Message, Vm};

// A bit of the capability's first word.
const ENABLE: u32 = 1 << 16;
const ENABLED_ORDER: u32 = 7 << 20;
const WIDE: u32 = 1 << 23;
const MASKABLE: u32 = 1 << 24;

pub struct Msi {
    capability: u16,
    /// The header, the address (two words if wide), the data, and if maskable the mask and pending bits.
    words: Vec<u32>,
    vectors: Vec<Vector>,
}

impl Msi {
    pub fn of(vm: &Arc<Vm>, function: &dyn PciFunction) -> io::Result<Option<Self>> {
        let Some(capability) = find_capability(function, CAP_MSI) else { return Ok(None) };
        let header = read_u32(function, capability) & !(ENABLE | ENABLED_ORDER);
        let length = 3 + usize::from(header & WIDE != 0) + 2 * usize::from(header & MASKABLE != 0);
        let mut words = vec![0; length];
        words[0] = header;
        let vectors = Vector::several(vm, function.irq_count(Irq::Msi).min(32) as u16)?;
        Ok(Some(Self { capability, words, vectors }))
    }

    fn data_word(&self) -> usize {
        2 + usize::from(self.words[0] & WIDE != 0)
    }

    /// How many vectors are in use.
    pub fn enabled(&self) -> usize {
        let wanted = 1 << ((self.words[0] & ENABLED_ORDER) >> 20);
        if self.words[0] & ENABLE != 0 { self.vectors.len().min(wanted) } else { 0 }
    }

    pub fn triggers(&self) -> io::Result<Vec<EventFd>> {
        vector::triggers(&self.vectors[..self.enabled()])
    }

    pub fn read_config(&mut self, offset: u16, data: &mut [u8]) {
        let pending_word = self.data_word() + 2;
        if offset & !3 == self.capability + 4 * pending_word as u16 {
            let vectors = self.vectors.iter().rev();
            let bits = vectors.fold(0, |bits, vector| bits << 1 | u32::from(vector.is_pending()));
            self.words.get_mut(pending_word).into_iter().for_each(|word| *word = bits);
        }
        copy_overlap(data, offset, self.words.as_bytes(), self.capability);
    }

    /// Returns whether the write was to this capability.
    pub fn write_config(&mut self, offset: u16, data: &[u8]) -> bool {
        let within = offset.checked_sub(self.capability);
        if within.is_none_or(|within| usize::from(within) >= self.words.as_bytes().len()) {
            return false;
        }
        let (header, writable) = (self.words[0], ENABLE | ENABLED_ORDER);
        copy_overlap(self.words.as_mut_bytes(), self.capability, data, offset);
        self.words[0] = header & !writable | self.words[0] & writable;

        let (enabled, data_word) = (self.enabled() as u32, self.data_word());
        let high = if header & WIDE != 0 { self.words[2] } else { 0 };
        let address = u64::from(high) << 32 | u64::from(self.words[1]);
        let first = self.words[data_word] & 0xffff & !enabled.saturating_sub(1);
        let mask = self.words.get(data_word + 1).copied().unwrap_or(0);
        for (index, vector) in (0..).zip(&mut self.vectors) {
            let live = index < enabled && mask & 1 << index == 0;
            vector.set(live.then_some(Message { address, data: first | index }));
        }
        true
    }
}
