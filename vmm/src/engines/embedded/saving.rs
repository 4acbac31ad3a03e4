//! A machine's state for a snapshot: that of KVM, of the emulated PCI functions and of the serial port.

use std::sync::Arc;

use anyhow::{Context, ensure};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::{VcpuFd, VmFd};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::cpu_state::CpuState;
use super::devices::{SerialPort, UartState};
use super::pci::{BusState, PciRoot};
use crate::config::slots::PciAddress;

#[derive(Deserialize, Serialize)]
pub struct MachineState {
    /// The guest's own clock, in nanoseconds. It goes on from there.
    clock: u64,
    interrupt_chips: Vec<kvm_irqchip>,
    cpus: Vec<CpuState>,
    pci: BusState,
    serial: Option<UartState>,
}

/// The parts of one boot that have state.
pub struct Stateful {
    pub vm: Arc<VmFd>,
    pub vcpus: Vec<Arc<Mutex<VcpuFd>>>,
    pub msr_numbers: Vec<u32>,
    pub pci: Arc<PciRoot>,
    /// The functions that are not assigned devices.
    pub emulated: Vec<PciAddress>,
    pub serial: Option<Arc<SerialPort>>,
}

impl Stateful {
    /// Call it while the vCPUs and the disks stand still.
    pub fn save(&self) -> anyhow::Result<MachineState> {
        let chip = |chip_id| {
            let mut state = kvm_irqchip { chip_id, ..Default::default() };
            self.vm.get_irqchip(&mut state).map(|()| state)
        };
        let cpu = |vcpu: &Arc<Mutex<VcpuFd>>| {
            CpuState::of(&*vcpu.try_lock().context("a vCPU runs")?, &self.msr_numbers)
        };
        Ok(MachineState {
            cpus: self.vcpus.iter().map(cpu).collect::<Result<_, _>>()?,
            interrupt_chips: [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
                .into_iter()
                .map(chip)
                .collect::<Result<_, _>>()?,
            clock: self.vm.get_clock()?.clock,
            pci: self.pci.save(&self.emulated),
            serial: self.serial.as_ref().and_then(|port| port.save()),
        })
    }

    /// The devices come last, so that the state of the APICs does not replace their interrupts.
    pub fn load(&self, state: MachineState) -> anyhow::Result<()> {
        ensure!(state.cpus.len() == self.vcpus.len(), "it has another number of vCPUs");
        ensure!(
            state.serial.is_some() == self.serial.is_some(),
            "--serial cannot change to or from off"
        );
        for (cpu, vcpu) in state.cpus.iter().zip(&self.vcpus) {
            cpu.load_into(&vcpu.lock())?;
            // This makes the guest's watchdogs forgive the time. A guest without kvmclock cannot be told.
            let _ = vcpu.lock().kvmclock_ctrl();
        }
        state.interrupt_chips.iter().try_for_each(|chip| self.vm.set_irqchip(chip))?;
        self.vm.set_clock(&kvm_clock_data { clock: state.clock, ..Default::default() })?;
        self.serial.iter().zip(state.serial).try_for_each(|(port, uart)| port.load(uart))?;
        self.pci.load(&self.emulated, state.pci)
    }
}
