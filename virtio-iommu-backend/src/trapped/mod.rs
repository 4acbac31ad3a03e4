//! An assigned device whose policy has to see some of its registers.

use std::io;
use std::sync::Arc;

use ringfence_policies::{PAGE_SIZE, Trapping};
use vmm_sys_util::eventfd::EventFd;

use crate::iommu::{Iommu, Trap};
use crate::pci::{Bar, Irq, PciFunction};

mod relay;

use relay::Relay;

pub struct TrappedDevice {
    iommu: Arc<Iommu>,
    endpoint: u32,
    trap: Trap,
    /// Only where descriptors are checked.
    relay: Option<Relay>,
}

impl TrappedDevice {
    /// The IOMMU must have this trap for this endpoint.
    pub fn new(iommu: Arc<Iommu>, endpoint: u32, trap: Trap) -> io::Result<Self> {
        let relay = || Relay::start(iommu.clone(), endpoint, &*trap.device);
        let relay = (trap.trapping == Trapping::Registers).then(relay).transpose()?;
        Ok(Self { iommu, endpoint, trap, relay })
    }

    fn is_direct(&self, bar: u8, page: u64) -> bool {
        let profile = self.trap.profile;
        let is_in_page =
            |offset: u32| bar == 0 && u64::from(offset) / PAGE_SIZE == page / PAGE_SIZE;
        match self.trap.trapping {
            Trapping::Registers => profile.direct_pages.iter().copied().any(is_in_page),
            some => !profile.queues.iter().any(|it| some.orders(it) && is_in_page(it.doorbell())),
        }
    }
}

impl PciFunction for TrappedDevice {
    fn read_config(&self, offset: u16, data: &mut [u8]) {
        self.trap.device.read_config(offset, data);
    }

    fn write_config(&self, offset: u16, data: &[u8]) {
        self.trap.device.write_config(offset, data);
    }

    fn bars(&self) -> Vec<Bar> {
        let mut bars = self.trap.device.bars();
        for bar in &mut bars {
            let Some(direct) = &mut bar.direct else { continue };
            let pages = direct.ranges.drain(..).flat_map(|range| range.step_by(PAGE_SIZE as usize));
            let pages: Vec<_> = pages.filter(|page| self.is_direct(bar.index, *page)).collect();
            let runs = pages.chunk_by(|left, right| left + PAGE_SIZE == *right);
            direct.ranges.extend(runs.map(|run| run[0]..run[run.len() - 1] + PAGE_SIZE));
        }
        bars
    }

    fn read_bar(&self, bar: u8, offset: u64, data: &mut [u8]) {
        // A VMM may trap what it was free to map.
        match self.is_direct(bar, offset) {
            true => self.trap.device.read_bar(bar, offset, data),
            false => self.iommu.read_register(self.endpoint, &self.trap, bar, offset, data),
        }
    }

    fn write_bar(&self, bar: u8, offset: u64, data: &[u8]) {
        let last = offset.saturating_add(data.len().saturating_sub(1) as u64);
        match self.is_direct(bar, offset) && offset / PAGE_SIZE == last / PAGE_SIZE {
            true => self.trap.device.write_bar(bar, offset, data),
            false => self.iommu.write_register(self.endpoint, &self.trap, bar, offset, data),
        }
    }

    fn irq_count(&self, irq: Irq) -> u32 {
        self.trap.device.irq_count(irq)
    }

    fn connect_irqs(&self, irq: Irq, first: u32, triggers: Vec<EventFd>) -> io::Result<()> {
        let triggers = match &self.relay {
            Some(relay) => relay.interpose(irq, first, triggers)?,
            None => triggers,
        };
        self.trap.device.connect_irqs(irq, first, triggers)
    }

    fn disconnect_irqs(&self, irq: Irq) {
        self.trap.device.disconnect_irqs(irq);
        self.relay.iter().for_each(|relay| relay.disconnect(Some(irq)));
    }

    fn unmask_intx(&self, on: Option<&EventFd>) -> io::Result<()> {
        self.trap.device.unmask_intx(on)
    }

    fn reset(&self) {
        self.iommu.reset_device(self.endpoint, &self.trap);
        self.relay.iter().for_each(|relay| relay.disconnect(None));
    }
}
