//! A host device on vfio-pci, as a guest's PCI function.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_CONFIG_REGION_INDEX as CONFIG, VFIO_PCI_ERR_IRQ_INDEX, VFIO_PCI_REQ_IRQ_INDEX,
};
use vmm_sys_util::eventfd::EventFd;

use super::deed::{Conveyed, Deed, Space};
use super::device_file::DeviceFile;
use super::errors::ErrorCounts;
use super::interrupts::Interrupts;
use super::leftovers::Leftovers;
use super::{AssignError, HostDevice, Resets, regions};
use crate::guest_warn;
use crate::host_iommu::{Alarm, DmaGate};
use crate::pci::registers::{self, COMMAND, COMMAND_BUS_MASTER, MsixLayout, copy_overlap};
use crate::pci::{Bar, Irq, PciFunction, into_eventfd, new_eventfd};

/// Extended capabilities that belong to the host: ACS, ARI, ATS, SR-IOV, PRI, resizable BARs, PASID.
const HIDDEN_CAPABILITIES: [u16; 7] = [0x0d, 0x0e, 0x0f, 0x10, 0x13, 0x15, 0x1b];
const BUS_MASTER: u8 = COMMAND_BUS_MASTER as u8;
/// What a device that has left the bus reads as. No command register does.
const GONE: u8 = 0xff;
const COMMAND_READS: usize = 4;
const IRQS: [Irq; 3] = [Irq::Intx, Irq::Msi, Irq::MsiX];
const ALARMS: [(Alarm, u32); 2] =
    [(Alarm::Error, VFIO_PCI_ERR_IRQ_INDEX), (Alarm::Recall, VFIO_PCI_REQ_IRQ_INDEX)];

pub struct AssignedDevice {
    host: HostDevice,
    pub(super) device: DeviceFile,
    /// Unless the device was opened by its own file.
    pub(super) group: Option<Arc<File>>,
    space: Arc<Space>,
    /// False while another process has the device. Nothing that would change it has any effect then.
    is_ours: AtomicBool,
    /// The eventfd for each offset and value that VFIO writes by itself.
    signals: Mutex<BTreeMap<(u32, u32), OwnedFd>>,
    bars: Vec<Bar>,
    alarms: Vec<(Alarm, u32, EventFd)>,
    errors: Mutex<Option<ErrorCounts>>,
    /// The offsets of capabilities that read as the null capability.
    hidden: Vec<u16>,
    mastering: Mutex<Mastering>,
    /// What a reset of the function alone leaves.
    after_reset: Leftovers,
    interrupts: Mutex<Option<Interrupts>>,
    /// Of an access to config space, since the last reset.
    failure: Mutex<Option<io::Error>>,
    when_unstoppable: OnceLock<fn()>,
}

/// The device is a bus master only while the first two hold.
#[derive(Default)]
struct Mastering {
    guest_enabled: bool,
    gate_open: bool,
    leftovers: Leftovers,
}

impl Mastering {
    fn note_change(&mut self) {
        if self.guest_enabled && self.gate_open {
            self.leftovers.note_mastering(Instant::now());
        }
    }
}

fn new_alarms(device: &DeviceFile) -> io::Result<Vec<(Alarm, u32, EventFd)>> {
    let present = ALARMS.into_iter().filter(|(_, index)| device.irq_counts[*index as usize] > 0);
    present.map(|(alarm, index)| Ok((alarm, index, new_eventfd()?))).collect()
}

impl AssignedDevice {
    pub(super) fn new(
        host: HostDevice,
        file: File,
        group: Option<Arc<File>>,
        space: Arc<Space>,
    ) -> io::Result<Self> {
        let device = DeviceFile::new(file)?;
        let after_reset = Leftovers::after_reset(Resets::of(&host.path).own_is_weak());
        let mut assigned = Self {
            errors: ErrorCounts::of(&host.path).into(),
            host,
            group,
            is_ours: space.is_ours().into(),
            space,
            signals: Mutex::default(),
            alarms: new_alarms(&device)?,
            bars: Vec::new(),
            device,
            hidden: Vec::new(),
            mastering: Mutex::new(Mastering { leftovers: after_reset, ..Default::default() }),
            after_reset,
            interrupts: Mutex::default(),
            failure: Mutex::default(),
            when_unstoppable: OnceLock::new(),
        };
        assigned.connect_alarms()?;
        assigned.stop();
        let msix = MsixLayout::of(&assigned);
        assigned.bars = regions::bars(&assigned.device, msix.as_ref());
        assigned.hidden = assigned.find_hidden();
        assigned.failure.get_mut().take().map_or(Ok(assigned), Err)
    }

    fn is_ours(&self) -> bool {
        self.is_ours.load(Ordering::SeqCst)
    }

    fn connect_alarms(&self) -> io::Result<()> {
        let mut alarms = self.alarms.iter().filter(|_| self.is_ours());
        alarms.try_for_each(|(_, index, event)| {
            self.device.connect(*index, 0, std::slice::from_ref(event))
        })
    }

    /// A failed read looks like all ones. So ask this after setting the device up by its config space.
    pub fn check_config_access(&self) -> Result<(), AssignError> {
        let refused =
            |error: io::Error| AssignError::Vfio(self.host.address.clone(), error.to_string());
        self.failure.lock().take().map(refused).map_or(Ok(()), Err)
    }

    /// `last_resort` is called if the device cannot be kept from making DMA. Only closing it would stop it.
    pub fn when_unstoppable(&self, last_resort: fn()) {
        self.when_unstoppable.get_or_init(|| last_resort);
    }

    pub fn host(&self) -> &HostDevice {
        &self.host
    }

    /// What KVM knows the device by.
    pub fn file_for_kvm(&self) -> &File {
        self.group.as_ref().unwrap_or(&self.device.file)
    }

    fn find_hidden(&self) -> Vec<u16> {
        let capabilities = registers::extended_capabilities(|offset| self.config_word(offset));
        capabilities.filter(|(_, id)| HIDDEN_CAPABILITIES.contains(id)).map(|it| it.0).collect()
    }

    pub(super) fn has_ats_enabled(&self) -> bool {
        registers::has_ats_enabled(|offset| self.config_word(offset))
    }

    /// With nothing hidden. It is 0 beyond the device's config space.
    fn config_word(&self, offset: u16) -> u32 {
        let mut word = [0; 4];
        if self.position(CONFIG, offset.into(), word.len()).is_some() {
            self.read(CONFIG, offset.into(), &mut word);
        }
        u32::from_le_bytes(word)
    }

    /// The place in the device file, if the access lies within the region.
    fn position(&self, region: u32, offset: u64, length: usize) -> Option<u64> {
        let region = &self.device.regions[region as usize];
        (offset.checked_add(length as u64)? <= region.size).then(|| region.offset + offset)
    }

    /// Returns whether it could.
    fn read(&self, region: u32, offset: u64, data: &mut [u8]) -> bool {
        let position = self.position(region, offset, data.len());
        match position.map(|position| self.device.file.read_exact_at(data, position)) {
            Some(Ok(())) => return true,
            Some(Err(error)) if region == CONFIG => {
                guest_warn!("{}: a read of config space failed: {error}", self.host.address);
                *self.failure.lock() = Some(error);
            }
            _ => {}
        }
        data.fill(0xff);
        false
    }

    fn write(&self, region: u32, offset: u64, data: &[u8]) {
        let position = self.position(region, offset, data.len()).filter(|_| self.is_ours());
        if let Some(Err(error)) =
            position.map(|position| self.device.file.write_all_at(data, position))
        {
            let address = &self.host.address;
            guest_warn!("{address}: a write to region {region} at {offset:#x} failed: {error}");
            if region == CONFIG {
                *self.failure.lock() = Some(error);
            }
        }
    }

    /// The change ends on a read, which cannot pass DMA writes that the device has already sent.
    fn apply(&self, mastering: &Mastering) {
        if !self.is_ours() {
            return;
        }
        let wanted = if mastering.guest_enabled && mastering.gate_open { BUS_MASTER } else { 0 };
        for _ in 0..COMMAND_READS {
            let mut command = [0];
            if !self.read(CONFIG, COMMAND.into(), &mut command) {
                continue;
            }
            if command[0] == GONE || command[0] & BUS_MASTER == wanted {
                return;
            }
            self.write(CONFIG, COMMAND.into(), &[command[0] ^ BUS_MASTER]);
        }
        if wanted == 0 {
            let reason = format!("{} cannot be kept from making DMA", self.host.address);
            log::error!("{reason}");
            *self.failure.lock() = Some(io::Error::other(reason));
            self.when_unstoppable.get().into_iter().for_each(|last_resort| last_resort());
        }
    }

    fn disable(&self, interrupts: Option<Interrupts>) {
        let interrupts = interrupts.filter(|_| self.is_ours());
        if let Some((irq, Err(error))) = interrupts.map(|it| (it.irq, it.disconnect(&self.device)))
        {
            guest_warn!("{}: cannot turn {irq:?} off: {error}", self.host.address);
        }
    }

    fn is_anothers_error(&self, signals: u64) -> bool {
        let is_anothers = self.errors.lock().as_mut().is_some_and(|it| it.explain(signals));
        if is_anothers {
            guest_warn!("{} goes on after a neighbour's PCIe error", self.host.address);
        }
        is_anothers
    }
}

/// Passing the device between processes. Its guest has parked it.
impl AssignedDevice {
    pub fn convey(&self) -> io::Result<Conveyed> {
        let signals = self.signals.lock();
        let (address, space) = (self.host.address.clone(), self.space.kind);
        let own = [&self.device.file, &self.space.file]
            .into_iter()
            .chain(&self.group)
            .map(|it| it.as_fd());
        let files = own.chain(signals.values().map(AsFd::as_fd)).map(|it| it.try_clone_to_owned());
        let deed = Deed { address, space, signals: signals.keys().copied().collect() };
        Ok(Conveyed(deed, files.collect::<Result<_, _>>()?))
    }

    pub(super) fn keep_signals(&self, signals: impl Iterator<Item = ((u32, u32), OwnedFd)>) {
        self.signals.lock().extend(signals);
    }

    /// Leaves the device to another process.
    pub fn lend(&self) {
        self.is_ours.store(false, Ordering::SeqCst);
        self.space.set_ours(false);
    }

    /// Takes the device from another process, and replaces that one's interrupts with ours.
    pub fn claim(&self) -> io::Result<()> {
        if self.is_ours.swap(true, Ordering::SeqCst) {
            return Ok(());
        }
        self.space.set_ours(true);
        self.apply(&self.mastering.lock());
        // VFIO refuses to turn off the kinds that are not on.
        IRQS.into_iter().for_each(|irq| _ = self.device.disconnect(irq as u32));
        self.interrupts.lock().iter_mut().try_for_each(|it| it.connect_again(&self.device))?;
        self.connect_alarms()
    }
}

/// The index of the command register's low byte in an access, if the access covers it.
fn command_index(offset: u16, length: usize) -> Option<usize> {
    COMMAND.checked_sub(offset).map(usize::from).filter(|index| *index < length)
}

impl DmaGate for AssignedDevice {
    fn set_open(&self, open: bool) {
        let mut mastering = self.mastering.lock();
        if std::mem::replace(&mut mastering.gate_open, open) != open {
            mastering.note_change();
            self.apply(&mastering);
        }
    }

    fn stop(&self) {
        let mut mastering = self.mastering.lock();
        // No driver has stopped it, as after a crash.
        if std::mem::take(&mut mastering.guest_enabled) {
            mastering.leftovers.note_left_running();
        }
        self.apply(&mastering);
    }

    fn may_be_finishing(&self) -> bool {
        self.mastering.lock().leftovers.are_possible(Instant::now())
    }

    fn take_alarm(&self) -> Option<Alarm> {
        let is_raised = |(alarm, _, event): &&(Alarm, u32, EventFd)| {
            event.read().is_ok_and(|count| *alarm != Alarm::Error || !self.is_anothers_error(count))
        };
        self.alarms.iter().find(is_raised).map(|(alarm, ..)| *alarm)
    }

    fn missing_vectors(&self) -> u32 {
        self.interrupts.lock().as_ref().map_or(0, Interrupts::missing)
    }
}

impl PciFunction for AssignedDevice {
    fn read_config(&self, offset: u16, data: &mut [u8]) {
        // A device without extended config space has an empty list of capabilities there.
        let room = self.device.regions[CONFIG as usize].size.saturating_sub(offset.into());
        let (present, absent) = data.split_at_mut(data.len().min(room as usize));
        self.read(CONFIG, offset.into(), present);
        absent.fill(0);
        copy_overlap(data, offset, &[0; 4], registers::ROM);
        for &capability in &self.hidden {
            copy_overlap(data, offset, &[0; 2], capability);
        }
        if let Some(index) = command_index(offset, data.len()) {
            data[index] |= if self.mastering.lock().guest_enabled { BUS_MASTER } else { 0 };
        }
    }

    fn write_config(&self, offset: u16, data: &[u8]) {
        // Held for every write: one that resets the function saves and restores the command.
        let mut mastering = self.mastering.lock();
        let mut data = data.to_vec();
        if let Some(index) = command_index(offset, data.len()) {
            mastering.guest_enabled = data[index] & BUS_MASTER != 0;
            mastering.note_change();
            data[index] &= if mastering.gate_open { !0 } else { !BUS_MASTER };
        }
        self.write(CONFIG, offset.into(), &data);
    }

    fn bars(&self) -> Vec<Bar> {
        self.bars.clone()
    }

    fn read_bar(&self, bar: u8, offset: u64, data: &mut [u8]) {
        match bar {
            0..6 => _ = self.read(bar.into(), offset, data),
            _ => data.fill(0xff),
        }
    }

    fn write_bar(&self, bar: u8, offset: u64, data: &[u8]) {
        if bar < 6 {
            self.write(bar.into(), offset, data);
        }
    }

    fn write_on_signal(&self, offset: u32, value: u32) -> io::Result<EventFd> {
        let mut signals = self.signals.lock();
        let event = match signals.entry((offset, value)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(regions::write_on_signal(&self.device, offset, value)?)
            }
        };
        event.try_clone().map(into_eventfd)
    }

    fn irq_count(&self, irq: Irq) -> u32 {
        self.device.irq_counts[irq as usize]
    }

    fn has_scarce_vectors(&self) -> bool {
        true
    }

    fn connect_irqs(&self, irq: Irq, first: u32, triggers: Vec<EventFd>) -> io::Result<()> {
        if !self.is_ours() {
            return Ok(());
        }
        let mut interrupts = self.interrupts.lock();
        self.disable(interrupts.take_if(|current| current.irq != irq));
        interrupts.get_or_insert(Interrupts::new(irq)).connect(&self.device, first, triggers)
    }

    fn disconnect_irqs(&self, irq: Irq) {
        let mut interrupts = self.interrupts.lock();
        self.disable(interrupts.take_if(|current| current.irq == irq));
    }

    fn unmask_intx(&self, on: Option<&EventFd>) -> io::Result<()> {
        if let (Some(event), Some(interrupts)) = (on, &mut *self.interrupts.lock()) {
            interrupts.unmasker = Some(event.try_clone()?);
        }
        if self.is_ours() { self.device.unmask_intx(on) } else { Ok(()) }
    }

    fn reset(&self) {
        self.stop();
        for irq in IRQS {
            self.disconnect_irqs(irq);
        }
        // Also brings the device back from D3, where a guest that shuts down may leave it.
        if let Some(Err(error)) = self.is_ours().then(|| self.device.reset()) {
            guest_warn!("{}: its reset failed: {error}", self.host.address);
        }
        self.mastering.lock().leftovers = self.after_reset;
        *self.failure.lock() = None;
    }
}
