//! What bare-metal tests in the conventions of kvm-unit-tests expect of a machine. Only a
//! multiboot kernel gets these.

use std::collections::VecDeque;
use std::sync::Arc;

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::VmFd;
use parking_lot::Mutex;
use ringfence_backend::pci::registers::copy_overlap;

use super::place;
use crate::engines::embedded::bus::{BusDevice, Claim};
use crate::engines::embedded::halt::{Halt, Reason};
use crate::engines::embedded::vm::Vm;

/// Writing `n` ends the process with status `2n + 1`.
struct ExitPort(Arc<Halt>);

impl BusDevice for ExitPort {
    fn write(&self, _: u64, data: &[u8]) {
        self.0.request(Reason::Exit(data.first().map_or(0, |code| code << 1) | 1));
    }
}

/// QEMU's fw_cfg: a key goes to the first port, and its value comes from the second.
struct FirmwareConfig {
    vcpus: u8,
    memory_bytes: u64,
    unread: Mutex<VecDeque<u8>>,
}

impl BusDevice for FirmwareConfig {
    fn read(&self, _: u64, data: &mut [u8]) {
        let mut unread = self.unread.lock();
        data.fill_with(|| unread.pop_front().unwrap_or(0));
    }

    fn write(&self, offset: u64, data: &[u8]) {
        const SIGNATURE: u8 = 0x00;
        const RAM_SIZE: u8 = 0x03;
        const CPUS: u8 = 0x05;
        const MAX_CPUS: u8 = 0x0f;

        let value = match (offset, data) {
            (0, [SIGNATURE, 0]) => u32::from_le_bytes(*b"QEMU").into(),
            (0, [RAM_SIZE, 0]) => self.memory_bytes,
            (0, [CPUS | MAX_CPUS, 0]) => self.vcpus.into(),
            _ => 0,
        };
        *self.unread.lock() = value.to_le_bytes().into();
    }
}

/// A port for each input of the I/O APIC.
struct InterruptLines(Arc<VmFd>);

impl BusDevice for InterruptLines {
    fn write(&self, offset: u64, data: &[u8]) {
        // The call fails only without an interrupt controller.
        let _ = self.0.set_irq_line(offset as u32, data.iter().any(|level| *level != 0));
    }
}

/// Memory that traps, so that KVM has to emulate each instruction that touches it.
struct Scratch(Mutex<Vec<u8>>);

impl BusDevice for Scratch {
    fn read(&self, offset: u64, data: &mut [u8]) {
        copy_overlap(data, offset as u16, &self.0.lock(), 0);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let mut memory = self.0.lock();
        memory.iter_mut().skip(offset as usize).zip(data).for_each(|(to, from)| *to = *from);
    }
}

pub fn install_test_devices(
    vm: &Vm,
    fd: &Arc<VmFd>,
    vcpus: u8,
    memory_bytes: u64,
    halt: &Arc<Halt>,
) -> anyhow::Result<Vec<Claim>> {
    fd.create_pit2(kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() })?;
    let scratch = |size| Arc::new(Scratch(Mutex::new(vec![0; size])));
    let config = FirmwareConfig { vcpus, memory_bytes, unread: Mutex::default() };
    Ok(vec![
        place(&vm.ports, 0xe0..0xe4, scratch(4))?,
        place(&vm.ports, 0xf4..0xf8, Arc::new(ExitPort(halt.clone())))?,
        place(&vm.ports, 0x510..0x512, Arc::new(config))?,
        place(&vm.ports, 0x2000..0x2018, Arc::new(InterruptLines(fd.clone())))?,
        place(&vm.mmio, 0xff00_0000..0xff01_0000, scratch(0x1_0000))?,
    ])
}
