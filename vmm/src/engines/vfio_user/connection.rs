//! A VMM's vfio-user messages, as calls of a PCI function.
//! None is answered with an error: cloud-hypervisor would wait for ever for the reply it expects.

use std::fs::File;
use std::io;
use std::sync::Arc;

use ringfence_backend::guest_warn;
use ringfence_backend::pci::registers::CONFIG_SIZE;
use ringfence_backend::pci::{Irq, PciFunction, into_eventfd};
use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, ServerBackend};

use super::Shared;
use super::decoding::Decoding;
use super::interrupts::Interrupts;
use super::ram::Lease;

/// The kinds of interrupt, by VFIO's index.
pub const IRQS: [Irq; 3] = [Irq::Intx, Irq::Msi, Irq::MsiX];

/// When it ends, the function is reset before the RAM is let go.
pub struct Connection<'a> {
    function: &'a Arc<dyn PciFunction>,
    shared: &'a Shared,
    /// The IOMMU has none.
    decoding: Option<Decoding>,
    interrupts: Interrupts,
    leases: Vec<Lease>,
    used: bool,
    /// Set when the VMM first speaks.
    generation: Option<u32>,
}

impl<'a> Connection<'a> {
    pub fn new(function: &'a Arc<dyn PciFunction>, shared: &'a Shared, is_iommu: bool) -> Self {
        let decoding = (!is_iommu).then(|| Decoding::start(&**function));
        let interrupts = Interrupts::new(function.clone());
        Self {
            function,
            shared,
            decoding,
            interrupts,
            leases: Vec::new(),
            used: false,
            generation: None,
        }
    }

    /// Whether another VM has taken the place of this connection's.
    fn is_disowned(&mut self) -> bool {
        let current = self.shared.generations.current();
        *self.generation.get_or_insert(current) != current
    }

    fn is_asleep(&self) -> bool {
        self.decoding.as_ref().is_some_and(Decoding::is_asleep)
    }

    fn reset_function(&mut self) {
        self.interrupts = Interrupts::new(self.function.clone());
        self.function.reset();
    }
}

fn config_offset(region: u32, offset: u64, length: usize) -> Option<u16> {
    let fits = offset.saturating_add(length as u64) <= CONFIG_SIZE.into();
    (region == VFIO_PCI_CONFIG_REGION_INDEX && fits).then_some(offset as u16)
}

impl ServerBackend for Connection<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        match (config_offset(region, offset, data.len()), region) {
            (Some(offset), _) => match &self.decoding {
                Some(decoding) => decoding.read_config(&**self.function, offset, data),
                None => self.function.read_config(offset, data),
            },
            (None, 0..6) if !self.is_asleep() => self.function.read_bar(region as u8, offset, data),
            _ => data.fill(0xff),
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        if self.is_disowned() {
            return Ok(());
        }
        self.used = true;
        match (config_offset(region, offset, data.len()), region) {
            (Some(offset), _) => match &mut self.decoding {
                Some(decoding) => decoding.write_config(&**self.function, offset, data),
                None => self.function.write_config(offset, data),
            },
            (None, 0..6) if !self.is_asleep() => {
                if self.decoding.is_none() {
                    self.shared.find_devices();
                }
                self.function.write_bar(region as u8, offset, data);
            }
            _ => {}
        }
        Ok(())
    }

    /// This only tells us where the guest's RAM is. The policy decides what a device reaches.
    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        if self.is_disowned() {
            return Ok(());
        }
        // Anything else is a ROM, or a device's BAR.
        let is_ram = |file: &File| {
            flags.contains(DmaMapFlags::READ_WRITE)
                && !file.metadata().is_ok_and(|it| !it.is_file())
        };
        if let Some(file) = file.filter(is_ram) {
            match self.shared.ram.lease(file, offset, address, size) {
                Ok(lease) => self.leases.push(lease),
                Err(error) => guest_warn!("no device can use the RAM at {address:#x}: {error:#}"),
            }
        }
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let all = flags.contains(DmaUnmapFlags::UNMAP_ALL);
        self.leases.retain(|lease| !all && !lease.overlaps(address, size));
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        if self.is_disowned() || self.shared.generations.is_changing() {
            return Ok(());
        }
        self.reset_function();
        self.decoding.iter_mut().for_each(|it| *it = Decoding::start(&**self.function));
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        let Some(&irq) = IRQS.get(index as usize).filter(|_| !self.is_disowned()) else {
            return Ok(());
        };
        let events: Vec<_> = files.into_iter().map(into_eventfd).collect();
        let result = match flags & VFIO_IRQ_SET_ACTION_TYPE_MASK {
            VFIO_IRQ_SET_ACTION_TRIGGER if count == 0 => {
                self.interrupts.disconnect(irq);
                Ok(())
            }
            VFIO_IRQ_SET_ACTION_TRIGGER if flags & VFIO_IRQ_SET_DATA_EVENTFD != 0 => {
                self.used = true;
                self.shared.generations.note_triggers(&events);
                self.interrupts.connect(irq, start, count, events)
            }
            // INTx masks itself when it fires, which is all that a VMM needs of this.
            VFIO_IRQ_SET_ACTION_MASK if irq == Irq::Intx => Ok(()),
            VFIO_IRQ_SET_ACTION_UNMASK if irq == Irq::Intx => {
                self.function.unmask_intx(events.first())
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        };
        if let Err(error) = result {
            guest_warn!("the host cannot set up a device's {irq:?} interrupts: {error}");
        }
        Ok(())
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        if self.used && !self.is_disowned() {
            self.reset_function();
        }
        self.shared.placement.doubt();
    }
}
