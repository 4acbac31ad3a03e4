//! The embedded engine. RAM and devices last as long as the tenant; a [`Machine`] lasts one boot.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, anyhow};
use kvm_ioctls::Kvm;
use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::Iommu;
use ringfence_backend::pci::PciFunction;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::vfio::AssignedDevice;
use ringfence_backend::virtio::VirtioPci;
use serde::Deserialize;
use vm_memory::{Bytes, GuestAddress};

use crate::config::slots::{PciAddress, Slots};
use crate::config::{Pinning, SerialMode, flag};
use crate::confine::sandbox::{Role, restrict_calls};
use crate::engines::Engine;
use crate::engines::helper::Helper;
use crate::engines::raw_disk::Image;
use crate::tenant::console::{Attached, Outlet};
use crate::tenant::devices::{self as protected, Bus, IOMMU_SLOT, ProtectedDevice};
use crate::tenant::life::Life;
use crate::tenant::snapshot::{Freezer, Saved};
use crate::tenant::{GuestControl, Tenant};

mod acpi;
mod backlog;
mod boot;
mod bus;
mod config;
mod cpu;
mod cpu_state;
mod devices;
mod disk;
mod dsdt;
#[cfg(feature = "fuzz")]
pub mod fuzz {
    pub use super::disk::fuzz::disk;
    pub use super::pci::fuzz::pci;
}
mod freezer;
mod halt;
mod hypervisor;
mod layout;
mod machine;
mod memory;
mod pci;
mod plan;
mod saving;
mod stock_driver;
mod vcpu;
mod vm;

use devices::{PowerButton, SerialPort};
use halt::{Halt, Reason};
use machine::Machine;
pub use plan::Plan;
use saving::Stateful;

/// How soon the vCPUs follow a pause or its end.
const HOLD_PAUSE: Duration = Duration::from_millis(100);

struct Embedded {
    is_sandboxed: bool,
    pinning: Pinning,
    kvm: Kvm,
    life: Arc<Life>,
    serial: Option<Arc<SerialPort>>,
    assigned: Vec<ProtectedDevice>,
    /// Where the guest finds the IOMMU, unless it has neither a balloon nor a device to show.
    iommu_address: Option<PciAddress>,
    /// The IOMMU and the disks.
    emulated: Vec<(PciAddress, Arc<dyn PciFunction>)>,
    ram: GuestRam,
    /// The guest to go on with, in place of a first boot.
    saved: Option<Saved>,
    /// Whether a predecessor still has the devices, and their address spaces.
    awaits_devices: bool,
    control: Arc<Control>,
    _outlet: Attached,
}

struct Control {
    vcpus: u8,
    memory_bytes: u64,
    iommu: Arc<Iommu>,
    halt: Arc<Halt>,
    power_button: PowerButton,
    has_guest: AtomicBool,
    disks: Vec<Arc<Image>>,
    has_disk_server: bool,
    images: Mutex<boot::Images>,
    helper: Helper,
    life: Arc<Life>,
    /// The engine closes the devices when it ends, and this outlasts it.
    assigned: Vec<Weak<AssignedDevice>>,
    cpu_features: cpu::Features,
    /// `None` between two boots.
    stateful: Mutex<Option<Stateful>>,
}

fn open_kvm() -> anyhow::Result<Kvm> {
    Kvm::new().map_err(|error| {
        let fix = match error.errno() {
            libc::EACCES | libc::EPERM => "add this user to the kvm group",
            _ => "enable virtualization in the firmware, and load kvm_intel or kvm_amd",
        };
        anyhow!("cannot open /dev/kvm: {error}; {fix}")
    })
}

impl Embedded {
    fn new(
        plan: Plan,
        helper: Helper,
        life: Arc<Life>,
        mut saved: Option<Saved>,
    ) -> anyhow::Result<Self> {
        let Plan { checked, config, serial: mode, images, stock_driver } = plan;
        let (kvm, spec, devices) = (open_kvm()?, &checked.spec, &checked.spec.devices);
        let named = devices.iter().filter_map(|device| device.slot);
        let mut slots = Slots::reserving(named.chain(checked.shape.used_slots.clone()))?;
        let iommu_slot = checked.shows_iommu().then(|| slots.take(IOMMU_SLOT)).transpose()?;
        let iommu_address = iommu_slot.map(|slot| PciAddress::new(slot, 0));

        let iommu = protected::new_iommu(&checked, Some(stock_driver), &life)?;
        let conveyed = saved.as_mut().and_then(|saved| saved.conveyed.take());
        let awaits_devices = conveyed.as_ref().is_some_and(|it| !it.is_empty());
        let assigned =
            protected::open(&iommu, devices, &mut slots, Bus::Own, spec.assignment(), conveyed)?;
        let memory_bytes = config.memory.size;
        if !devices.is_empty() {
            iommu.check_fit(memory_bytes, layout::ram_end(memory_bytes))?;
        }
        let ram =
            memory::allocate(&config.memory, saved.as_mut().and_then(|it| Some(it.ram.pop()?.1)))?;

        let mut emulated: Vec<(_, Arc<dyn PciFunction>)> = Vec::new();
        if let Some(address) = iommu_address {
            emulated.push((address, Arc::new(VirtioPci::new(iommu.clone()))));
        }
        let mut disks = Vec::new();
        for (source, slot) in &config.disks {
            let slot = slot.map_or_else(|| slots.take(1), Ok)?;
            let device =
                disk::open(source, &ram, &mut disks, saved.is_some()).context(flag::DISK)?;
            emulated.push((PciAddress::new(slot, 0), Arc::new(VirtioPci::new(device))));
        }
        // What can be refused is refused before the console's file is made.
        let cpu_features = machine::cpu_model(&kvm, config.vcpus, &ram)?.features();
        if let Some(saved) = &mut saved {
            cpu::Features::deserialize(&saved.manifest.layout)?.check_are_in(&cpu_features)?;
            saved.check_devices(&iommu).and_then(|()| saved.check_disks(&checked))?;
        } else {
            images.load(&ram)?;
        }
        let serial = (mode != SerialMode::Off).then(|| SerialPort::new(&life.console));
        let serial = serial.transpose().context("cannot start the serial port")?;
        let _outlet =
            Outlet::open(&mode, &spec.own_files())?.attach(&life.console).context(flag::SERIAL)?;
        let (vcpus, (halt, power_button, has_guest)) = (config.vcpus, Default::default());
        let control = Arc::new(Control {
            vcpus,
            memory_bytes,
            iommu,
            halt,
            power_button,
            has_guest,
            disks,
            has_disk_server: checked.shape.has_server,
            images: images.into(),
            helper,
            life: life.clone(),
            assigned: assigned.iter().map(|it| Arc::downgrade(&it.assigned)).collect(),
            cpu_features,
            stateful: None.into(),
        });
        let is_sandboxed = !spec.no_sandbox;
        Ok(Self {
            is_sandboxed,
            pinning: checked.pinning,
            kvm,
            life,
            serial,
            assigned,
            iommu_address,
            emulated,
            ram,
            saved,
            awaits_devices,
            control,
            _outlet,
        })
    }

    /// All that can be done ahead of the guest's state is, because the guest stands still from then on.
    fn take_in(&self, saved: &mut Saved, tenant: &Tenant) -> anyhow::Result<Machine> {
        let machine = (!self.awaits_devices).then(|| Machine::build(self, false)).transpose()?;
        let state = saved.load(&tenant.engine.iommu(), |address, bytes| {
            self.ram
                .write_slice(bytes, GuestAddress(address))
                .context("it has pages outside the guest's RAM")
        })?;
        let take_devices = || {
            self.assigned
                .iter()
                .try_for_each(|device| device.assigned.claim())
                .context("cannot take the devices over")?;
            self.control.iommu.set_ram(self.ram.clone())?;
            Machine::build(self, false)
        };
        let (machine, disks) = (machine.map_or_else(take_devices, Ok)?, &self.control.disks);
        disks.iter().try_for_each(|disk| disk.lock())?;
        machine.load(state).and_then(|()| saved.commit(tenant))?;
        disks.iter().for_each(|disk| disk.gate.open());
        Ok(machine)
    }

    /// Returns when the halt has a reason.
    fn boot_once(&mut self, tenant: &Arc<Tenant>) -> anyhow::Result<()> {
        if self.life.status().boots > 0 {
            self.control.take_new_images().unwrap_or_else(|error| {
                guest_warn!("the guest boots its earlier kernel and initramfs: {error:#}");
            });
        }
        let mut saved = self.saved.take();
        let machine = saved
            .as_mut()
            .map_or_else(|| Machine::build(self, true), |it| self.take_in(it, tenant))?;
        let ((machine, stateful), halt) = (machine.start(&self.pinning)?, &self.control.halt);
        *self.control.stateful.lock() = Some(stateful);
        self.life.note_boot();
        saved.into_iter().for_each(|saved| saved.note_started(tenant));
        while !halt.wait_for(HOLD_PAUSE) {
            match (self.life.holds_guest(), halt.is_holding()) {
                (true, false) => machine.vcpus.hold(),
                (false, true) => halt.set_holding(false),
                _ => continue,
            }
            self.life.note_still(halt.is_holding());
        }
        self.control.stateful.lock().take();
        drop(machine);
        // DMA stops before its mappings go.
        self.assigned.iter().for_each(|assigned| assigned.function.reset());
        self.emulated.iter().for_each(|(_, function)| function.reset());
        Ok(())
    }
}

impl Engine for Embedded {
    fn control(&self) -> Arc<dyn GuestControl> {
        self.control.clone()
    }

    /// Mapping RAM can pin for minutes. So it has a thread of its own, for which a stop does not wait.
    fn boot(&mut self, _: &Arc<Tenant>) -> anyhow::Result<()> {
        let ram = if self.awaits_devices { GuestRam::default() } else { self.ram.clone() };
        let control = self.control.clone();
        let map = move || {
            let mapped = control.iommu.set_ram(ram);
            let mapped = mapped.context("cannot map the guest's RAM for its devices");
            control.halt.request(mapped.map_or_else(Reason::Failed, |()| Reason::Reset));
        };
        let thread = std::thread::Builder::new().name("pin".into()).spawn(map);
        thread.context("cannot start the thread that maps RAM")?;
        if self.is_sandboxed { restrict_calls(Role::Vmm) } else { Ok(()) }
    }

    /// Boots the guest once its RAM is mapped, and again after each reset. Returns the exit code.
    fn run(mut self: Box<Self>, tenant: &Arc<Tenant>) -> anyhow::Result<u8> {
        let halt = self.control.halt.clone();
        while !halt.wait_for(HOLD_PAUSE) {}
        match halt.take() {
            Some(Reason::Exit(code)) => {
                // Withdrawing the devices would wait for the pin.
                std::mem::forget(self.assigned);
                return Ok(code);
            }
            Some(Reason::Failed(error)) => return Err(error),
            _ => self.control.has_guest.store(true, Ordering::Relaxed),
        }
        loop {
            let is_delayed = self.life.holds_guest() && !self.life.is_paused_by_operator();
            if is_delayed {
                halt.wait_for(HOLD_PAUSE);
            } else {
                self.boot_once(tenant)?;
            }
            match halt.take() {
                Some(Reason::Exit(code)) => return Ok(code),
                Some(Reason::Failed(error)) => return Err(error),
                Some(Reason::PowerOff) if !self.life.note_power_off() => return Ok(0),
                Some(Reason::Reset) if !self.life.note_reset() => return Ok(0),
                _ => {}
            }
        }
    }
}

impl Control {
    /// Opens the kernel and the initramfs again. A failure keeps the earlier ones.
    fn take_new_images(&self) -> anyhow::Result<()> {
        let mut images = self.images.lock();
        let new = images.open_again(&self.helper)?;
        plan::rehearse_boot(&new, self.memory_bytes)?;
        *images = new;
        Ok(())
    }
}

impl GuestControl for Control {
    fn vcpus(&self) -> u16 {
        self.vcpus.into()
    }

    fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    fn iommu(&self) -> Arc<Iommu> {
        self.iommu.clone()
    }

    fn full_disks(&self) -> Vec<PathBuf> {
        let full = self.disks.iter().filter(|disk| disk.is_full());
        full.map(|disk| disk.path.clone()).collect()
    }

    fn bytes_written(&self) -> Option<u64> {
        (!self.has_disk_server).then(|| self.disks.iter().map(|disk| disk.bytes_written()).sum())
    }

    fn assigned(&self) -> Vec<Arc<AssignedDevice>> {
        self.assigned.iter().filter_map(Weak::upgrade).collect()
    }

    fn freezer(self: Arc<Self>) -> anyhow::Result<Box<dyn Freezer>> {
        Ok(Box::new(freezer::Freezer::new(self)?))
    }

    fn start_successor(&self) -> anyhow::Result<(u32, UnixStream)> {
        self.helper.start_successor()
    }

    fn resume(&self) {
        self.halt.poke();
    }

    fn prepare_reboot(&self) -> anyhow::Result<()> {
        self.take_new_images()
    }

    fn press_power_button(&self) -> bool {
        self.power_button.press();
        self.has_guest.load(Ordering::Relaxed)
    }

    fn reset(&self) -> anyhow::Result<()> {
        self.halt.request(Reason::Reset);
        Ok(())
    }

    fn stop(&self) {
        self.halt.request(Reason::Exit(0));
    }
}
