//! A device with any config space, and a guest that does anything to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use arbitrary::{Arbitrary, Unstructured};
use kvm_bindings::{kvm_irq_routing_entry, kvm_userspace_memory_region};
use parking_lot::Mutex;
use ringfence_backend::pci::registers::*;
use ringfence_backend::pci::{Bar, ConfigSpace, DirectRanges, Irq, PciFunction, Shortcut};
use rustix::fs::{MemfdFlags, memfd_create};
use vmm_sys_util::eventfd::EventFd;

use super::{PciRoot, Windows};
use crate::config::slots::PciAddress;
use crate::engines::embedded::hypervisor::Hypervisor;
use crate::engines::embedded::layout;
use crate::engines::embedded::vm::Vm;

const HIGH_WINDOW: Range<u64> = 4 << 30..8 << 30;
const RAM: u64 = 512 << 20;
const BAR_SIZE: u64 = 0x4000;
/// Each takes descriptors, of which a test has few.
const MAX_VECTORS: u16 = 64;

#[derive(Arbitrary)]
enum Step {
    Config { offset: u16, value: u32, length: u8 },
    Memory { offset: u16, value: u64, length: u8 },
    Port { port: u16, value: u32, length: u8 },
}

#[derive(Default)]
struct FakeKvm {
    slots: Mutex<BTreeMap<u32, Range<u64>>>,
    watched: Mutex<BTreeSet<u32>>,
}

impl Hypervisor for FakeKvm {
    #[allow(unsafe_code)]
    unsafe fn set_slot(&self, slot: kvm_userspace_memory_region) -> io::Result<()> {
        let (mut slots, range) =
            (self.slots.lock(), slot.guest_phys_addr..slot.guest_phys_addr + slot.memory_size);
        assert_eq!(slots.remove(&slot.slot).is_some(), range.is_empty());
        if !range.is_empty() {
            let machine = [0..RAM, layout::ECAM, layout::IO_APIC.into()..HIGH_WINDOW.start];
            let is_apart =
                |other: &Range<u64>| other.end <= range.start || range.end <= other.start;
            assert!(machine.iter().chain(slots.values()).all(is_apart), "a BAR hides something");
            slots.insert(slot.slot, range);
        }
        Ok(())
    }

    fn set_routes(&self, routes: &[kvm_irq_routing_entry]) -> io::Result<()> {
        assert!(routes.len() <= usize::from(MAX_VECTORS) + 128, "the routes grow");
        Ok(())
    }

    fn set_shortcut(&self, _: u64, _: &Shortcut, _: bool) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn watch(&self, _: &EventFd, _: Option<&EventFd>, line: u32) -> io::Result<()> {
        assert!(self.watched.lock().insert(line));
        Ok(())
    }

    fn unwatch(&self, _: &EventFd, line: u32) -> io::Result<()> {
        assert!(self.watched.lock().remove(&line));
        Ok(())
    }
}

struct Device {
    config: Mutex<ConfigSpace>,
    memory: DirectRanges,
    /// Where it has its messages.
    msix: Mutex<Option<MsixLayout>>,
    msi: Mutex<Option<u16>>,
}

impl Device {
    /// A usual one, of which `changes` then replace bytes.
    fn new(changes: &[(u8, u8)]) -> Self {
        let mut config = ConfigSpace::new(1, 1, 0x02_00_00);
        config.define_bar(BAR_SIZE);
        config.define_port_bar(2, 16);
        config.add_capability(CAP_POWER, &[0; 6], &[0, 0, 3]);
        config.add_capability(CAP_MSI, &[&[0x84, 1][..], &[0; 20]].concat(), &[]);
        config.add_capability(CAP_MSIX, &[7, 0, 0, 0, 0, 0, 0, 8, 0, 0], &[]);
        config.define(INTERRUPT_LINE + 1, &[1], &[]);
        changes.iter().for_each(|(offset, value)| config.define((*offset).into(), &[*value], &[]));
        let file = std::fs::File::from(memfd_create("bar", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(BAR_SIZE).unwrap();
        let memory = DirectRanges {
            file: file.into(),
            offset: 0,
            ranges: vec![0x1000..0x2000, 0x3000..BAR_SIZE],
        };
        Self { config: config.into(), memory, msix: None.into(), msi: None.into() }
    }
}

impl PciFunction for Device {
    fn read_config(&self, offset: u16, data: &mut [u8]) {
        self.config.lock().read(offset, data);
    }

    fn write_config(&self, offset: u16, data: &[u8]) {
        let is_message = |capability: u16| (capability..capability + 12).contains(&offset);
        assert!(!self.msi.lock().is_some_and(is_message), "a message reached the device");
        self.config.lock().write(offset, data);
    }

    fn bars(&self) -> Vec<Bar> {
        let direct = Some(self.memory.clone());
        vec![Bar { index: 0, size: BAR_SIZE, direct }, Bar { index: 2, size: 16, direct: None }]
    }

    fn read_bar(&self, _: u8, offset: u64, _: &mut [u8]) {
        assert!(offset < BAR_SIZE);
    }

    fn write_bar(&self, bar: u8, offset: u64, data: &[u8]) {
        if let Some(MsixLayout { table: (of, table), .. }) = &*self.msix.lock() {
            let mut bytes = offset..offset + data.len() as u64;
            assert!(
                *of != bar || !bytes.any(|at| table.contains(&at)),
                "a message reached the device"
            );
        }
    }

    fn irq_count(&self, irq: Irq) -> u32 {
        [1, 4, MAX_VECTORS.into()][irq as usize]
    }

    fn has_scarce_vectors(&self) -> bool {
        true
    }

    fn connect_irqs(&self, irq: Irq, first: u32, triggers: Vec<EventFd>) -> io::Result<()> {
        assert!(first + triggers.len() as u32 <= self.irq_count(irq));
        Ok(())
    }

    fn disconnect_irqs(&self, _: Irq) {}

    fn reset(&self) {}
}

pub fn pci(bytes: &[u8]) {
    let input = <(Vec<(u8, u8)>, Vec<Step>)>::arbitrary_take_rest(Unstructured::new(bytes));
    let (changes, steps) = input.unwrap_or_default();
    let (kvm, device) = (Arc::new(FakeKvm::default()), Arc::new(Device::new(&changes)));
    let msix = MsixLayout::of(&*device);
    if msix.as_ref().is_some_and(|layout| layout.vectors > MAX_VECTORS) {
        return;
    }
    let (vm, address) = (Vm::new(kvm.clone(), Arc::default()), PciAddress::new(1, 0));
    let windows = Windows::new(HIGH_WINDOW, layout::memory_holes(RAM, 40));
    let Ok(claims) =
        PciRoot::install(&vm, vec![(address, device.clone())], windows, &Arc::default())
    else {
        return;
    };
    (*device.msix.lock(), *device.msi.lock()) = (msix, find_capability(&*device, CAP_MSI));
    for step in steps {
        let (bus, at, value, length) = match step {
            Step::Config { offset, value, length } => {
                (&vm.mmio, layout::ECAM.start + u64::from(offset), value.into(), length % 5)
            }
            Step::Memory { offset, value, length } => {
                (&vm.mmio, layout::PCI_LOW.start + u64::from(offset), value, length % 9)
            }
            Step::Port { port, value, length } => {
                (&vm.ports, port.into(), value.into(), length % 5)
            }
        };
        let data = &mut u64::to_le_bytes(value)[..length.into()];
        bus.write(at, data);
        bus.read(at, data);
    }
    drop(claims);
    assert!(kvm.slots.lock().is_empty());
}
