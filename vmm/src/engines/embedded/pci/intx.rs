//! A function's interrupt pin. KVM and VFIO pass the level and its acknowledgement between them.

use std::io;

use ringfence_backend::pci::registers::{INTERRUPT_LINE, read_u16};
use ringfence_backend::pci::{Irq, PciFunction, new_eventfd};
use vmm_sys_util::eventfd::EventFd;

use crate::engines::embedded::layout;
use crate::engines::embedded::vm::Vm;

pub struct Intx {
    trigger: EventFd,
    acknowledged: EventFd,
}

impl Intx {
    pub fn of(vm: &Vm, slot: u8, function: &dyn PciFunction) -> io::Result<Option<Self>> {
        let [_, pin] = read_u16(function, INTERRUPT_LINE).to_le_bytes();
        if !(1..=4).contains(&pin) || function.irq_count(Irq::Intx) == 0 {
            return Ok(None);
        }
        let line = layout::intx_line(slot, pin - 1);
        function.write_config(INTERRUPT_LINE, &[line as u8]);
        let (trigger, acknowledged) = (new_eventfd()?, new_eventfd()?);
        vm.hypervisor.watch(&trigger, Some(&acknowledged), line)?;
        Ok(Some(Self { trigger, acknowledged }))
    }

    pub fn connect(&self, function: &dyn PciFunction) -> io::Result<()> {
        function.connect_irqs(Irq::Intx, 0, vec![self.trigger.try_clone()?])?;
        function.unmask_intx(Some(&self.acknowledged))
    }
}
