//! The ACPI power button. Its interrupt is the only event of the DSDT's generic event device.

use std::io;

use parking_lot::Mutex;
use ringfence_backend::pci::new_eventfd;
use vmm_sys_util::eventfd::EventFd;

use crate::engines::embedded::layout;
use crate::engines::embedded::vm::Vm;

/// The button gets a new interrupt line at each boot.
#[derive(Default)]
pub struct PowerButton(Mutex<Option<EventFd>>);

impl PowerButton {
    pub fn install(&self, vm: &Vm) -> io::Result<()> {
        let line = new_eventfd()?;
        vm.hypervisor.watch(&line, None, layout::POWER_BUTTON_IRQ)?;
        *self.0.lock() = Some(line);
        Ok(())
    }

    pub fn press(&self) {
        // Only a full counter fails, and then a press is pending already.
        self.0.lock().iter().for_each(|line| _ = line.write(1));
    }
}
