//! An assigned device's interrupts. Each vector takes one of the host's, of which a CPU has about 200.

use std::io;

use vmm_sys_util::eventfd::EventFd;

use super::device_file::DeviceFile;
use crate::pci::{Irq, signal, splice_triggers};

/// Those of one kind.
pub struct Interrupts {
    pub irq: Irq,
    triggers: Vec<EventFd>,
    /// The host has vectors for the first so many.
    live: usize,
    /// What unmasks INTx.
    pub unmasker: Option<EventFd>,
}

impl Interrupts {
    pub fn new(irq: Irq) -> Self {
        Self { irq, triggers: Vec::new(), live: 0, unmasker: None }
    }

    /// Those for which the host has no vector.
    pub fn missing(&self) -> u32 {
        (self.triggers.len() - self.live) as u32
    }

    /// After a failure, the device keeps as many vectors as the host could give it.
    pub fn connect(
        &mut self,
        device: &DeviceFile,
        first: u32,
        triggers: Vec<EventFd>,
    ) -> io::Result<()> {
        let (index, start) = (self.irq as u32, first as usize);
        let end = self.live.min(start + triggers.len());
        splice_triggers(&mut self.triggers, device.irq_counts[index as usize], first, triggers)?;
        if start < end {
            device.connect(index, first, &self.triggers[start..end])?;
        }
        match self.missing() {
            0 => Ok(()),
            _ if self.irq == Irq::MsiX && device.can_add_vectors => self.add_each(device),
            _ => self.enable_anew(device),
        }
    }

    fn add_each(&mut self, device: &DeviceFile) -> io::Result<()> {
        while let Some(trigger) = self.triggers.get(self.live) {
            device.connect(self.irq as u32, self.live as u32, std::slice::from_ref(trigger))?;
            self.live += 1;
        }
        Ok(())
    }

    /// Before Linux 6.5, VFIO cannot change the number of vectors while they are on.
    fn enable_anew(&mut self, device: &DeviceFile) -> io::Result<()> {
        let (before, mut outcome) = (self.live, Ok(()));
        if before > 0 {
            device.disconnect(self.irq as u32)?;
        }
        self.live = self.triggers.len();
        while self.live > 0 {
            let Err(error) = device.connect(self.irq as u32, 0, &self.triggers[..self.live]) else {
                break;
            };
            outcome = outcome.and(Err(error));
            self.live = (self.live / 2).max(if self.live > before { before } else { 0 });
        }
        // The device may have raised one while they were off.
        self.triggers[..before].iter().for_each(signal);
        outcome
    }

    /// Call it when all of the device's interrupts are off.
    pub fn connect_again(&mut self, device: &DeviceFile) -> io::Result<()> {
        self.live = 0;
        self.enable_anew(device)?;
        self.unmasker.iter().try_for_each(|event| device.unmask_intx(Some(event)))
    }

    pub fn disconnect(self, device: &DeviceFile) -> io::Result<()> {
        if self.live > 0 { device.disconnect(self.irq as u32) } else { Ok(()) }
    }
}
