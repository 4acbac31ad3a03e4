//! The addresses that the PCI root forwards, and their first assignment to BARs.

use std::ops::Range;

use crate::engines::embedded::layout;

/// A larger 64-bit BAR goes above RAM, which leaves the low window for those that cannot.
const LARGEST_LOW_BAR: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BarKind {
    Ports,
    Memory32,
    Memory64,
}

pub struct Windows {
    holes: Vec<Range<u64>>,
    free_ports: Range<u64>,
    free_low: Range<u64>,
    free_high: Range<u64>,
}

impl Windows {
    /// A guest that ignores the windows, as with `pci=nocrs`, may put a BAR into any of the holes.
    pub fn new(high: Range<u64>, holes: Vec<Range<u64>>) -> Self {
        let (free_ports, free_low) = (layout::PCI_PORTS, layout::PCI_LOW);
        Self { free_ports, free_low, free_high: high, holes }
    }

    /// Where a BAR of this kind decodes. Elsewhere it could hide RAM or another device.
    pub fn allowed(&self, kind: BarKind) -> Vec<Range<u64>> {
        match kind {
            BarKind::Ports => vec![layout::FREE_PORTS],
            _ => self.holes.clone(),
        }
    }

    pub fn assign(&mut self, kind: BarKind, size: u64) -> Option<u64> {
        let (free, size) = match kind {
            BarKind::Ports => (&mut self.free_ports, size),
            BarKind::Memory64 if size > LARGEST_LOW_BAR => (&mut self.free_high, size),
            // A page to itself, so that it can be mapped.
            _ => (&mut self.free_low, size.max(4096)),
        };
        let start = free.start.checked_next_multiple_of(size)?;
        free.start = start.checked_add(size).filter(|end| *end <= free.end)?;
        Some(start)
    }
}
