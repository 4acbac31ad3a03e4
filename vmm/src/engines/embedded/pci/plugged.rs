//! A function in its slot: follows the guest's config writes with BAR decoding and interrupts.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::pci::registers::{
    BAR0, CAP_POWER, COMMAND, COMMAND_IO, COMMAND_MEMORY, INTERRUPT_LINE, MsixLayout, copy_overlap,
    find_capability, read_u16,
};
use ringfence_backend::pci::{Irq, PciFunction};
use serde::{Deserialize, Serialize};

use super::bar::PlacedBar;
use super::intx::Intx;
use super::msi::Msi;
use super::msix::Msix;
use super::windows::Windows;
use crate::config::slots::PciAddress;
use crate::engines::embedded::vm::Vm;

const POWER_STATE: u16 = 3;

pub struct Plugged {
    vm: Arc<Vm>,
    function: Arc<dyn PciFunction>,
    bars: Vec<PlacedBar>,
    /// The power management control register.
    power: Option<u16>,
    intx: Option<Intx>,
    msi: Option<Msi>,
    msix: Option<Arc<Mutex<Msix>>>,
    /// The kind of interrupt in use, and how many vectors it starts with.
    connected: Option<(Irq, usize)>,
}

/// The writes that bring an emulated function back. So a snapshot can do nothing that a guest cannot.
#[derive(Deserialize, Serialize)]
pub struct FunctionState {
    vectors: Vec<[u32; 4]>,
    config: Vec<(u16, u32)>,
    registers: Vec<(u64, u32)>,
}

impl Plugged {
    pub fn new(
        vm: &Arc<Vm>,
        address: PciAddress,
        function: Arc<dyn PciFunction>,
        windows: &mut Windows,
    ) -> anyhow::Result<Self> {
        let layout = MsixLayout::of(&*function);
        let msix = layout.as_ref().map(|layout| Msix::new(vm, layout)).transpose()?;
        let msix = msix.map(|msix| Arc::new(Mutex::new(msix)));
        let place = |bar| PlacedBar::new(&function, bar, layout.clone().zip(msix.clone()), windows);
        let mut plugged = Self {
            vm: vm.clone(),
            bars: function.bars().into_iter().map(place).collect::<Result<_, _>>()?,
            power: find_capability(&*function, CAP_POWER).map(|capability| capability + 4),
            intx: Intx::of(vm, address.slot(), &*function)?,
            msi: Msi::of(vm, &*function)?,
            msix,
            function,
            connected: None,
        };
        if let Some(power) = plugged.power {
            plugged.write_config(power, &[0]);
        }
        plugged.write_config(COMMAND, &(COMMAND_IO | COMMAND_MEMORY).to_le_bytes());
        plugged.update_interrupts();
        Ok(plugged)
    }

    pub fn read_config(&mut self, offset: u16, data: &mut [u8]) {
        self.function.read_config(offset, data);
        if let Some(msi) = &mut self.msi {
            msi.read_config(offset, data);
        }
        if let Some(msix) = &self.msix {
            msix.lock().read_config(offset, data);
        }
    }

    pub fn write_config(&mut self, offset: u16, data: &[u8]) {
        if self.msi.as_mut().is_some_and(|msi| msi.write_config(offset, data))
            || self.msix.as_ref().is_some_and(|msix| msix.lock().write_config(offset, data))
        {
            return self.update_interrupts();
        }
        let word = offset & !3;
        if word != COMMAND && !(BAR0..BAR0 + 24).contains(&word) && Some(word) != self.power {
            return self.function.write_config(offset, data);
        }
        // VFIO faults on a mapped BAR that does not decode, so the mapping has to go first.
        let before = self.enables(0, &[]);
        self.update_bars(before & self.enables(offset, data));
        self.function.write_config(offset, data);
        self.update_bars(self.enables(0, &[]));
    }

    pub fn save(&mut self) -> FunctionState {
        let (capability, vectors) = self.msix.as_ref().map(|msix| msix.lock().save()).unzip();
        let mut word = |offset| {
            let mut bytes = [0; 4];
            self.read_config(offset, &mut bytes);
            (offset, u32::from_le_bytes(bytes))
        };
        // Nothing decodes while the BARs move.
        let places =
            (BAR0..BAR0 + 24).step_by(4).chain([INTERRUPT_LINE, COMMAND]).chain(capability);
        let config = [(COMMAND, 0)].into_iter().chain(places.map(&mut word)).collect();
        FunctionState {
            vectors: vectors.unwrap_or_default(),
            config,
            registers: self.function.state_as_writes(),
        }
    }

    /// Returns whether the function has taken its driver's settings again.
    pub fn load(&mut self, state: FunctionState) -> bool {
        self.msix.iter().for_each(|msix| msix.lock().load(&state.vectors));
        state
            .config
            .iter()
            .for_each(|(offset, word)| self.write_config(offset & 0xffc, &word.to_le_bytes()));
        state
            .registers
            .iter()
            .for_each(|(offset, word)| self.function.write_bar(0, *offset, &word.to_le_bytes()));
        self.function.state_as_writes().last() == state.registers.last()
    }

    /// The command register as it would be after this write, or 0 if the function would sleep.
    fn enables(&self, offset: u16, data: &[u8]) -> u16 {
        let after_write = |register| {
            let mut value = read_u16(&*self.function, register).to_le_bytes();
            copy_overlap(&mut value, register, data, offset);
            u16::from_le_bytes(value)
        };
        let asleep = self.power.is_some_and(|power| after_write(power) & POWER_STATE != 0);
        if asleep { 0 } else { after_write(COMMAND) }
    }

    pub fn follow_direct_ranges(&mut self) {
        let bars = self.bars.iter_mut().zip(self.function.bars());
        bars.for_each(|(placed, bar)| placed.set_direct(&self.vm, bar));
    }

    fn update_bars(&mut self, command: u16) {
        self.bars.iter_mut().for_each(|bar| bar.update(&self.vm, command));
    }

    fn update_interrupts(&mut self) {
        let choices = [
            (Irq::MsiX, self.msix.as_ref().map_or(0, |msix| msix.lock().is_enabled().into())),
            (Irq::Msi, self.msi.as_ref().map_or(0, Msi::enabled)),
            (Irq::Intx, self.intx.is_some().into()),
        ];
        let wanted = choices.into_iter().find(|(_, vectors)| *vectors > 0);
        if wanted == self.connected {
            return;
        }
        if let Some((irq, _)) = std::mem::replace(&mut self.connected, wanted) {
            self.function.disconnect_irqs(irq);
        }
        if let Some((irq, Err(error))) = wanted.map(|(irq, _)| (irq, self.connect(irq))) {
            guest_warn!("the host cannot give a device its {irq:?} interrupts: {error}");
        }
    }

    fn connect(&self, irq: Irq) -> io::Result<()> {
        match (irq, &self.intx, &self.msi, &self.msix) {
            (Irq::Intx, Some(intx), _, _) => intx.connect(&*self.function)?,
            (Irq::Msi, _, Some(msi), _) => self.function.connect_irqs(irq, 0, msi.triggers()?)?,
            (Irq::MsiX, _, _, Some(msix)) => msix.lock().connect(&*self.function),
            _ => {}
        }
        Ok(())
    }
}
