//! What the guest may not change in a real device that another VMM has mapped.
//!
//! cloud-hypervisor keeps a BAR mapped while the device sleeps or has its memory turned off. VFIO
//! then faults on an access, which ends the VM. So the device stays awake and decodes, and only the
//! guest's view changes. And since KVM is not told of the device, it would ignore a guest's cache
//! flushes, so the device may not turn snooping off.

use ringfence_backend::pci::PciFunction;
use ringfence_backend::pci::registers::{
    CAP_EXPRESS, CAP_POWER, COMMAND, COMMAND_BUS_MASTER, COMMAND_MEMORY, find_capability, read_u16,
};

const MEMORY: u8 = COMMAND_MEMORY as u8;
const BUS_MASTER: u8 = COMMAND_BUS_MASTER as u8;
// The bits of the power state, in the power management control register.
const POWER_STATE: u8 = 3;
const KEEPS_ITS_STATE: u8 = 8;
/// A bit in the upper byte of PCI Express's device control register.
const NO_SNOOP: u8 = 8;

pub struct Decoding {
    /// The offsets of those two bytes.
    power: Option<u16>,
    snoop: Option<u16>,
    // The state as the guest has set it.
    has_memory_on: bool,
    power_state: u8,
    /// Whether a device that seems to sleep is to be a bus master again when it wakes.
    was_master: bool,
}

/// The byte at this place of config space, if the access has it.
fn byte_at(data: &mut [u8], offset: u16, place: Option<u16>) -> Option<&mut u8> {
    data.get_mut(usize::from(place?.checked_sub(offset)?))
}

fn change(function: &dyn PciFunction, place: u16, change: impl FnOnce(u8) -> u8) {
    let mut byte = [0];
    function.read_config(place, &mut byte);
    function.write_config(place, &[change(byte[0])]);
}

impl Decoding {
    /// Call it again after each reset.
    pub fn start(function: &dyn PciFunction) -> Self {
        let has_memory_on = read_u16(function, COMMAND) & COMMAND_MEMORY != 0;
        let snoop = find_capability(function, CAP_EXPRESS).map(|capability| capability + 9);
        change(function, COMMAND, |command| command | MEMORY);
        snoop.into_iter().for_each(|place| change(function, place, |control| control & !NO_SNOOP));
        let power = find_capability(function, CAP_POWER).map(|capability| capability + 4);
        Self { power, snoop, has_memory_on, power_state: 0, was_master: false }
    }

    pub fn is_asleep(&self) -> bool {
        self.power_state != 0
    }

    pub fn read_config(&self, function: &dyn PciFunction, offset: u16, data: &mut [u8]) {
        function.read_config(offset, data);
        if let Some(command) = byte_at(data, offset, Some(COMMAND)) {
            *command &= if self.has_memory_on { !0 } else { !MEMORY };
            *command |= if self.is_asleep() && self.was_master { BUS_MASTER } else { 0 };
        }
        if let Some(control) = byte_at(data, offset, self.power) {
            *control = *control & !POWER_STATE | self.power_state | KEEPS_ITS_STATE;
        }
    }

    pub fn write_config(&mut self, function: &dyn PciFunction, offset: u16, data: &[u8]) {
        let (mut data, was_asleep) = (data.to_vec(), self.is_asleep());
        if let Some(command) = byte_at(&mut data, offset, Some(COMMAND)) {
            (self.has_memory_on, self.was_master) =
                (*command & MEMORY != 0, *command & BUS_MASTER != 0);
            *command = (*command | MEMORY) & if was_asleep { !BUS_MASTER } else { !0 };
        }
        if let Some(control) = byte_at(&mut data, offset, self.power) {
            self.power_state = *control & POWER_STATE;
            *control &= !POWER_STATE;
        }
        byte_at(&mut data, offset, self.snoop).into_iter().for_each(|it| *it &= !NO_SNOOP);
        function.write_config(offset, &data);

        // A device that sleeps makes no DMA.
        match (was_asleep, self.is_asleep()) {
            (false, true) => change(function, COMMAND, |command| {
                self.was_master = command & BUS_MASTER != 0;
                command & !BUS_MASTER
            }),
            (true, false) if self.was_master => change(function, COMMAND, |it| it | BUS_MASTER),
            _ => {}
        }
    }
}
