//! The ways in which a PC powers off and resets.

use std::sync::Arc;

use ringfence_backend::ram::GuestRam;
use vm_memory::{Bytes, GuestAddress};

use super::place;
use crate::engines::embedded::bus::{BusDevice, Claim};
use crate::engines::embedded::halt::{Halt, Reason};
use crate::engines::embedded::layout;
use crate::engines::embedded::vm::Vm;

pub const SLEEP_TYPE_OFF: u8 = 5;
pub const RESET_COMMAND: u8 = 6;
const KEYBOARD_PORT: u64 = 0x64;

struct SleepControl(Arc<Halt>);

impl BusDevice for SleepControl {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(0);
    }

    fn write(&self, _: u64, data: &[u8]) {
        const SLEEP_ENABLE: u8 = 1 << 5;
        if data == [SLEEP_ENABLE | SLEEP_TYPE_OFF << 2] {
            self.0.request(Reason::PowerOff);
        }
    }
}

/// Only its reset line.
struct KeyboardController(Arc<Halt>);

impl BusDevice for KeyboardController {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(0);
    }

    fn write(&self, _: u64, data: &[u8]) {
        if data == [0xfe] {
            self.0.request(Reason::Reset);
        }
    }
}

/// The register lies among the PCI configuration ports, so the PCI root passes its writes on.
pub fn write_reset_control(halt: &Halt, value: u8) {
    if value & 4 != 0 {
        halt.request(Reason::Reset);
    }
}

pub fn install_power(vm: &Vm, ram: &GuestRam, halt: &Arc<Halt>) -> anyhow::Result<Vec<Claim>> {
    // Without EFI, Linux reboots a hardware-reduced machine by jumping to the BIOS.
    let [low, high, ..] = layout::RESET_PORT.to_le_bytes();
    // mov dx, port; mov al, command; out dx, al; hlt
    let stub = [0xba, low, high, 0xb0, RESET_COMMAND, 0xee, 0xf4];
    ram.write_slice(&stub, GuestAddress(layout::RESET_VECTOR))?;

    let at = |port, device| place(&vm.ports, port..port + 1, device);
    Ok(vec![
        at(layout::SLEEP_PORT, Arc::new(SleepControl(halt.clone())))?,
        at(KEYBOARD_PORT, Arc::new(KeyboardController(halt.clone())))?,
    ])
}
