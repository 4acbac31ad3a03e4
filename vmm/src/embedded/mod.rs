//! The embedded engine. RAM and devices last as long as the tenant; a [`Machine`] lasts one boot.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use kvm_ioctls::Kvm;
use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::Iommu;
use ringfence_backend::pci::PciFunction;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::VirtioPci;

use crate::balloon;
use crate::boot_files::Opener;
use crate::console::{Attached, Outlet, SerialMode};
use crate::control::EngineHandle;
use crate::disk_file::Image;
use crate::flags::{Assignment, DeviceFlag};
use crate::life::Life;
use crate::policy_choice::Terms;
use crate::protected::{self, IOMMU_SLOT, ProtectedDevice, Sizing};
use crate::slots::{PciAddress, Slots};

mod acpi;
mod backlog;
mod boot;
mod bus;
mod config;
mod cpu;
mod devices;
mod disk;
mod dsdt;
#[cfg(feature = "fuzz")]
pub mod fuzz {
    pub use super::disk::fuzz::disk;
    pub use super::pci::fuzz::pci;
}
mod halt;
mod hypervisor;
mod layout;
mod machine;
mod memory;
mod pci;
mod plan;
mod stock_driver;
mod vcpu;
mod vm;

pub use config::Config;
use devices::{PowerButton, SerialPort};
use halt::{Halt, Reason};
use machine::Machine;
pub use plan::Plan;

/// How soon the vCPUs follow a pause or its end.
const HOLD_PAUSE: Duration = Duration::from_millis(100);

pub struct Engine {
    kvm: Kvm,
    life: Arc<Life>,
    serial: Option<Arc<SerialPort>>,
    assigned: Vec<ProtectedDevice>,
    /// Where the guest finds the IOMMU, unless it has neither a balloon nor a device to show.
    iommu_address: Option<PciAddress>,
    /// The IOMMU and the disks.
    emulated: Vec<(PciAddress, Arc<dyn PciFunction>)>,
    ram: GuestRam,
    handle: Arc<Handle>,
    _outlet: Attached,
}

struct Handle {
    vcpus: u8,
    memory_bytes: u64,
    iommu: Arc<Iommu>,
    halt: Arc<Halt>,
    power_button: PowerButton,
    has_guest: AtomicBool,
    disks: Vec<Arc<Image>>,
    has_disk_server: bool,
    images: Mutex<boot::Images>,
    opener: Opener,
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

impl Engine {
    pub fn new(
        Plan { config, images, stock_driver }: Plan,
        devices: &[DeviceFlag],
        terms: Terms,
        assignment: Assignment,
        own_files: &[PathBuf],
        opener: Opener,
        life: Arc<Life>,
    ) -> anyhow::Result<Self> {
        let kvm = open_kvm()?;
        let named = devices.iter().map(|device| device.slot);
        let mut slots =
            Slots::reserving(named.chain(config.disks.iter().map(|disk| disk.slot)).flatten())?;
        let visible = config.balloon.is_some() || devices.iter().any(|device| device.iommu);
        let iommu_slot = visible.then(|| slots.take(IOMMU_SLOT)).transpose()?;
        let iommu_address = iommu_slot.map(|slot| PciAddress::new(slot, 0));

        let sizing =
            Sizing { vcpus: config.vcpus.into(), balloon: config.balloon, hotplug_bytes: 0 };
        let iommu = protected::new_iommu(terms, sizing, Some(stock_driver), &life)?;
        let has_disk_server = config.has_disk_server();
        iommu.doubt_memory(has_disk_server.then_some(balloon::SERVER_MAY_PIN));
        let assigned =
            protected::open(&iommu, devices, &mut slots, protected::Engine::Embedded, assignment)?;
        let memory_bytes = config.memory.size;
        if !devices.is_empty() {
            iommu.check_fit(memory_bytes, layout::ram_end(memory_bytes))?;
        }
        let ram = memory::allocate(&config.memory)?;

        let mut emulated: Vec<(_, Arc<dyn PciFunction>)> = Vec::new();
        if let Some(address) = iommu_address {
            emulated.push((address, Arc::new(VirtioPci::new(iommu.clone()))));
        }
        let mut disks = Vec::new();
        for disk in &config.disks {
            let slot = disk.slot.map_or_else(|| slots.take(1), Ok)?;
            let device = disk::open(&disk.source, &ram, &mut disks).context("--disk")?;
            emulated.push((PciAddress::new(slot, 0), Arc::new(VirtioPci::new(device))));
        }
        // What can be refused is refused before the console's file is made.
        machine::cpu_model(&kvm, config.vcpus, &ram)?;
        images.load(&ram)?;
        let serial = (config.serial != SerialMode::Off).then(|| SerialPort::new(&life.console));
        let serial = serial.transpose().context("cannot start the serial port")?;
        let _outlet =
            Outlet::open(&config.serial, own_files)?.attach(&life.console).context("--serial")?;
        let (vcpus, (halt, power_button, has_guest)) = (config.vcpus, Default::default());
        let handle = Arc::new(Handle {
            vcpus,
            memory_bytes,
            iommu,
            halt,
            power_button,
            has_guest,
            disks,
            has_disk_server,
            images: images.into(),
            opener,
        });
        Ok(Self { kvm, life, serial, assigned, iommu_address, emulated, ram, handle, _outlet })
    }

    pub fn handle(&self) -> Arc<dyn EngineHandle> {
        self.handle.clone()
    }

    /// That can pin for minutes, so it has a thread of its own, for which a stop does not wait.
    pub fn start_to_map_ram(&self) -> anyhow::Result<()> {
        let (handle, ram) = (self.handle.clone(), self.ram.clone());
        let map = move || {
            let mapped = handle.iommu.set_ram(ram);
            let mapped = mapped.context("cannot map the guest's RAM for its devices");
            handle.halt.request(mapped.map_or_else(Reason::Failed, |()| Reason::Reset));
        };
        let thread = std::thread::Builder::new().name("pin".into()).spawn(map);
        thread.map(drop).context("cannot start the thread that maps RAM")
    }

    /// Boots the guest once its RAM is mapped, and again after each reset. Returns the exit code.
    pub fn run(self) -> anyhow::Result<u8> {
        let halt = &self.handle.halt;
        while !halt.wait_for(HOLD_PAUSE) {}
        match halt.take() {
            Some(Reason::Exit(code)) => {
                // To withdraw them would wait for the pin.
                std::mem::forget(self.assigned);
                return Ok(code);
            }
            Some(Reason::Failed(error)) => return Err(error),
            _ => self.handle.has_guest.store(true, Ordering::Relaxed),
        }
        loop {
            let is_delayed = self.life.holds_guest() && !self.life.is_paused_by_operator();
            if is_delayed {
                halt.wait_for(HOLD_PAUSE);
            } else {
                self.boot_once()?;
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

    /// Returns when the halt has a reason.
    fn boot_once(&self) -> anyhow::Result<()> {
        if self.life.status().boots > 0 {
            self.handle.take_new_images().unwrap_or_else(|error| {
                guest_warn!("the guest boots its earlier kernel and initramfs: {error:#}");
            });
        }
        let (machine, halt) = (Machine::start(self)?, &self.handle.halt);
        self.life.note_boot();
        while !halt.wait_for(HOLD_PAUSE) {
            match (self.life.holds_guest(), halt.is_holding()) {
                (true, false) => machine.vcpus.hold(),
                (false, true) => halt.set_holding(false),
                _ => continue,
            }
            self.life.note_still(halt.is_holding());
        }
        drop(machine);
        // DMA stops before its mappings go.
        self.assigned.iter().for_each(|assigned| assigned.function.reset());
        self.emulated.iter().for_each(|(_, function)| function.reset());
        Ok(())
    }
}

impl Handle {
    /// A failure keeps the earlier ones.
    fn take_new_images(&self) -> anyhow::Result<()> {
        let mut images = self.images.lock();
        let new = images.open_again(&self.opener)?;
        plan::rehearse_boot(&new, self.memory_bytes)?;
        *images = new;
        Ok(())
    }
}

impl EngineHandle for Handle {
    fn name(&self) -> &'static str {
        "embedded"
    }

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
