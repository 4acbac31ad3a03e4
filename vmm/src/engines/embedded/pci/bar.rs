//! One BAR in the guest's address space: its direct ranges as memory slots, and the rest trapped.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::pci::registers::{
    BAR_64_BIT, BAR_IO, BAR0, COMMAND_IO, COMMAND_MEMORY, MsixLayout, read_u32,
};
use ringfence_backend::pci::{Bar, DirectRanges, PciFunction};
use vm_memory::{FileOffset, MmapRegion};

use super::msix::Msix;
use super::windows::{BarKind, Windows};
use crate::engines::embedded::bus::{BusDevice, Claim};
use crate::engines::embedded::vm::{MemorySlot, TakenShortcut, Vm};

pub type SharedMsix = (MsixLayout, Arc<Mutex<Msix>>);

pub struct PlacedBar {
    trap: Arc<Trap>,
    kind: BarKind,
    size: u64,
    allowed: Vec<Range<u64>>,
    /// Each with its offset in the BAR.
    direct: Vec<(u64, Arc<MmapRegion>)>,
    decoded: Option<Decoded>,
}

struct Decoded {
    address: u64,
    slots: Vec<MemorySlot>,
    shortcuts: Vec<TakenShortcut>,
    _claim: Claim,
}

struct Trap {
    function: Arc<dyn PciFunction>,
    index: u8,
    msix: Option<SharedMsix>,
}

fn map_direct(
    index: u8,
    direct: Option<DirectRanges>,
) -> anyhow::Result<Vec<(u64, Arc<MmapRegion>)>> {
    let Some(DirectRanges { file, offset, ranges }) = direct else { return Ok(Vec::new()) };
    let map = |range: Range<u64>| {
        let place = FileOffset::from_arc(file.clone(), offset + range.start);
        let (size, access) = (range.end - range.start, libc::PROT_READ | libc::PROT_WRITE);
        let mapping = MmapRegion::build(Some(place), size as usize, access, libc::MAP_SHARED);
        Ok((range.start, Arc::new(mapping.with_context(|| format!("cannot map BAR {index}"))?)))
    };
    ranges.into_iter().map(map).collect()
}

impl PlacedBar {
    /// Gives the BAR an address. It does not decode yet.
    pub fn new(
        function: &Arc<dyn PciFunction>,
        bar: Bar,
        msix: Option<SharedMsix>,
        windows: &mut Windows,
    ) -> anyhow::Result<Self> {
        let Bar { index, size, direct } = bar;
        let register = BAR0 + 4 * u16::from(index);
        let kind = match read_u32(&**function, register) {
            flags if flags & BAR_IO != 0 => BarKind::Ports,
            flags if flags & BAR_64_BIT != 0 => BarKind::Memory64,
            _ => BarKind::Memory32,
        };
        let no_room = || format!("the guest's address space has no room for BAR {index}");
        let address = windows.assign(kind, size).with_context(no_room)?.to_le_bytes();
        function.write_config(register, &address[..4]);
        if kind == BarKind::Memory64 {
            function.write_config(register + 4, &address[4..]);
        }

        let mappings = map_direct(index, direct)?;
        let trap = Arc::new(Trap { function: function.clone(), index, msix });
        Ok(Self {
            trap,
            kind,
            size,
            allowed: windows.allowed(kind),
            direct: mappings,
            decoded: None,
        })
    }

    fn programmed_address(&self) -> u64 {
        let register = BAR0 + 4 * u16::from(self.trap.index);
        let word = |register| u64::from(read_u32(&*self.trap.function, register));
        match self.kind {
            BarKind::Ports => word(register) & !3,
            BarKind::Memory32 => word(register) & !15,
            BarKind::Memory64 => word(register + 4) << 32 | word(register) & !15,
        }
    }

    /// Decodes where the BAR register says, if `command` enables its kind.
    pub fn update(&mut self, vm: &Arc<Vm>, command: u16) {
        let (enable, bus) = match self.kind {
            BarKind::Ports => (COMMAND_IO, &vm.ports),
            _ => (COMMAND_MEMORY, &vm.mmio),
        };
        let in_window = |address: &u64| {
            let holds = |window: &Range<u64>| self.size <= window.end - address;
            self.allowed.iter().filter(|window| window.contains(address)).any(holds)
        };
        let programmed = (command & enable != 0).then(|| self.programmed_address());
        let wanted = programmed.filter(in_window);
        // A guest finds a BAR's size by writing ones, and may turn it off with zeros.
        let is_meant = |address: &u64| *address != 0 && address & (0xf << 28) != 0xf << 28;
        if let (Some(address), None) = (programmed.filter(is_meant), wanted) {
            guest_warn!(
                "the guest put a BAR at {address:#x}, where it would hide something, so it does not decode"
            );
        }
        if wanted == self.decoded.as_ref().map(|decoded| decoded.address) {
            return;
        }
        self.decoded = None;
        let Some(address) = wanted else { return };
        let Some(claim) = bus.claim(address..address + self.size, self.trap.clone()) else {
            return guest_warn!(
                "the guest put two BARs at {address:#x}; the second does not decode"
            );
        };
        let (slots, shortcuts) = (self.slots_at(vm, address), self.shortcuts_at(vm, address));
        self.decoded = Some(Decoded { address, slots, shortcuts, _claim: claim });
    }

    /// Follows a change of the function's direct ranges. What cannot be mapped traps.
    pub fn set_direct(&mut self, vm: &Arc<Vm>, bar: Bar) {
        let Some(mut decoded) = self.decoded.take() else { return self.replace_direct(bar) };
        decoded.slots.clear();
        decoded.shortcuts.clear();
        self.replace_direct(bar);
        decoded.slots = self.slots_at(vm, decoded.address);
        decoded.shortcuts = self.shortcuts_at(vm, decoded.address);
        self.decoded = Some(decoded);
    }

    fn replace_direct(&mut self, bar: Bar) {
        let mappings = map_direct(bar.index, bar.direct);
        self.direct = mappings.inspect_err(|error| log::warn!("{error:#}")).unwrap_or_default();
    }

    fn slots_at(&self, vm: &Arc<Vm>, address: u64) -> Vec<MemorySlot> {
        // The device says what kind a BAR is. A slot at a port's number would lie over RAM.
        let direct = self.direct.iter().filter(|_| self.kind != BarKind::Ports);
        let slots = direct.filter_map(|(offset, mapping)| {
            let slot = vm.map(address + offset, mapping.clone());
            slot.inspect_err(|error| guest_warn!("the BAR at {address:#x} traps: {error}")).ok()
        });
        slots.collect()
    }

    /// A write that gets none exits, which is only slower.
    fn shortcuts_at(&self, vm: &Arc<Vm>, address: u64) -> Vec<TakenShortcut> {
        if self.trap.index != 0 || self.kind == BarKind::Ports {
            return Vec::new();
        }
        let shortcuts =
            self.trap.function.shortcuts().into_iter().filter(|it| it.offset() < self.size);
        shortcuts.filter_map(|shortcut| vm.take_shortcut(address, shortcut).ok()).collect()
    }
}

impl Trap {
    /// The MSI-X state and the offset into one of its structures, if the access starts there.
    fn within(
        &self,
        structure: impl Fn(&MsixLayout) -> &(u8, Range<u64>),
        offset: u64,
    ) -> Option<(&Mutex<Msix>, u64)> {
        let (layout, msix) = self.msix.as_ref()?;
        let (bar, range) = structure(layout);
        (*bar == self.index && range.contains(&offset)).then(|| (&**msix, offset - range.start))
    }
}

impl BusDevice for Trap {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some((msix, offset)) = self.within(|layout| &layout.table, offset) {
            msix.lock().read_table(offset, data);
        } else if let Some((msix, offset)) = self.within(|layout| &layout.pending, offset) {
            msix.lock().read_pending(offset, data);
        } else {
            self.function.read_bar(self.index, offset, data);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Some((msix, offset)) = self.within(|layout| &layout.table, offset) {
            let mut msix = msix.lock();
            msix.write_table(offset, data);
            msix.connect_more(&*self.function);
        } else if self.within(|layout| &layout.pending, offset).is_none() {
            self.function.write_bar(self.index, offset, data);
        }
    }
}
