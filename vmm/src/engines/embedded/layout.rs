//! The guest's physical addresses and I/O ports.

use std::ops::Range;

const GIB: u64 = 1 << 30;

// What the loader leaves in low memory, clear of real-mode programs.
pub const GDT: u64 = 0x500;
pub const CMDLINE: u64 = 0x2_0000;
pub const BOOT_INFO: u64 = 0x2_1000;
pub const MODULE_LIST: u64 = 0x2_2000;
pub const MEMORY_MAP: u64 = 0x2_3000;
pub const CONVENTIONAL_END: u64 = 0x9_fc00;
/// The RSDP comes first, where a search of the BIOS area finds it.
pub const ACPI: u64 = 0xe_0000;
pub const RESET_VECTOR: u64 = 0xf_fff0;
pub const HIGH_MEMORY: u64 = 0x10_0000;

pub const LOW_RAM_END: u64 = 3 * GIB;
pub const PCI_LOW: Range<u64> = LOW_RAM_END..0xe800_0000;
pub const ECAM: Range<u64> = 0xe800_0000..0xe810_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel.
pub const KVM_TSS: usize = 0xfffb_d000;
const HIGH_RAM: u64 = 4 * GIB;

pub const SERIAL_PORTS: Range<u64> = 0x3f8..0x400;
pub const SERIAL_IRQ: u32 = 4;
pub const POWER_BUTTON_IRQ: u32 = 5;
pub const PVPANIC_PORT: u64 = 0x505;
pub const SLEEP_PORT: u64 = 0x600;
pub const PCI_CONFIG_PORTS: Range<u64> = 0xcf8..0xd00;
pub const RESET_PORT: u64 = 0xcf9;
/// No device of the machine itself has these.
pub const FREE_PORTS: Range<u64> = 0x1000..0x1_0000;
pub const PCI_PORTS: Range<u64> = 0xc000..0x1_0000;

/// RAM goes around the hole below 4 GiB.
pub fn ram_ranges(size: u64) -> Vec<Range<u64>> {
    let low = size.min(LOW_RAM_END);
    [0..low, HIGH_RAM..HIGH_RAM + (size - low)].into_iter().filter(|ram| !ram.is_empty()).collect()
}

pub fn ram_end(size: u64) -> u64 {
    ram_ranges(size).last().map_or(0, |ram| ram.end)
}

/// Room for large BARs, above RAM. It is empty if the CPU's addresses end too soon.
/// The window stays under 39 bits because Linux gives devices no I/O address inside it.
pub fn pci_high(ram_end: u64, address_bits: u32) -> Range<u64> {
    let start = ram_end.next_multiple_of(HIGH_RAM);
    // AMD reserves the last 12 GiB below 1 TiB.
    let limit = (1u64 << address_bits.min(52)).saturating_sub(16 * GIB);
    start..limit.min(start + 256 * GIB).max(start)
}

/// The addresses that neither RAM nor a device of the machine itself has.
pub fn memory_holes(size: u64, address_bits: u32) -> Vec<Range<u64>> {
    let high = ram_end(size).max(HIGH_RAM)..1 << address_bits.min(52);
    vec![size.min(LOW_RAM_END)..ECAM.start, ECAM.end..IO_APIC.into(), high]
}

/// The I/O APIC input of a slot's interrupt pin, counted from 0 for INTA.
pub fn intx_line(slot: u8, pin: u8) -> u32 {
    16 + (u32::from(slot) + u32::from(pin)) % 8
}

#[test]
fn ram_goes_around_the_hole() {
    assert_eq!(ram_ranges(3 * GIB).len(), 1);
    assert_eq!(ram_ranges(5 * GIB), [0..3 * GIB, 4 * GIB..6 * GIB]);
    assert_eq!(pci_high(6 * GIB, 39), 8 * GIB..264 * GIB);
}
