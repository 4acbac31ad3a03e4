//! What the virtio-iommu device needs from the host. VFIO provides it; so do the tests.

use std::io;
use std::ops::RangeInclusive;

use ringfence_policies::PAGE_SIZE;
use vm_memory::VolatileSlice;

/// What a device may do with a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
}

impl Access {
    pub const READ_WRITE: Self = Self { read: true, write: true };
}

#[derive(Clone, Debug)]
pub struct HostLimits {
    /// A bit for each page size.
    pub page_sizes: u64,
    /// The I/O addresses that can be mapped: in order, apart, and at least one range.
    pub usable: Vec<RangeInclusive<u64>>,
    pub max_mappings: u32,
}

impl HostLimits {
    /// The last page of all 64 bits, which AMD offers, is left out. type1 finds no mapping in a
    /// range that ends there, and reports success.
    pub fn new(page_sizes: u64, mut usable: Vec<RangeInclusive<u64>>, max_mappings: u32) -> Self {
        for range in &mut usable {
            *range = *range.start()..=(*range.end()).min(u64::MAX - PAGE_SIZE);
        }
        usable.retain(|range| !range.is_empty());
        Self { page_sizes, usable, max_mappings }
    }

    /// From the first usable address to the last, holes included.
    pub fn span(&self) -> RangeInclusive<u64> {
        let first = self.usable.first().map_or(0, |range| *range.start());
        first..=self.usable.last().map_or(0, |range| *range.end())
    }

    pub fn can_map(&self, first: u64, last: u64) -> bool {
        self.usable.iter().any(|range| range.contains(&first) && range.contains(&last))
    }

    /// The parts of `span` that cannot be mapped.
    pub fn holes(&self, span: RangeInclusive<u64>) -> Vec<RangeInclusive<u64>> {
        let mut holes = Vec::new();
        let mut next = Some(*span.start());
        for range in &self.usable {
            let Some(start) = next else { break };
            if start < *range.start() {
                holes.push(start..=(range.start() - 1).min(*span.end()));
            }
            next = range.end().checked_add(1).map(|after| after.max(start));
        }
        holes.extend(next.map(|start| start..=*span.end()));
        holes.retain(|hole| !hole.is_empty());
        holes
    }
}

/// One address space of the host's IOMMU.
pub trait HostIommu: Send {
    /// Of the kernel's interface, for status.
    fn name(&self) -> &'static str;

    fn limits(&self) -> &HostLimits;

    /// Pins `memory` and maps it. A failure changes nothing.
    fn map(&mut self, address: u64, memory: VolatileSlice, access: Access) -> io::Result<()>;

    /// Removes the mappings in a range that splits none, and returns their total size.
    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64>;

    /// Removes every mapping, whoever has lost count of it. It fails unless none is left.
    fn clear(&mut self) -> io::Result<()>;
}

/// What the host's kernel has to say of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// A command on the host waits until the device is closed.
    Recall,
    /// One of PCIe, which cannot be corrected.
    Error,
}

/// A device's bus mastering, which tells apart devices that share an address space.
pub trait DmaGate: Send + Sync {
    /// While the gate is closed the device makes no DMA, whatever its driver asks for.
    fn set_open(&self, open: bool);

    /// Stops DMA until the guest enables bus mastering again.
    fn stop(&self);

    /// Whether its DMA may still be what an earlier boot or tenant had it do.
    fn may_be_finishing(&self) -> bool {
        false
    }

    fn take_alarm(&self) -> Option<Alarm> {
        None
    }

    /// The interrupt vectors that the guest uses and the host could not provide.
    fn missing_vectors(&self) -> u32 {
        0
    }
}
