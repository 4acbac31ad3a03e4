//! The embedded engine. RAM and devices last as long as the tenant; a [`Machine`] lasts one boot.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow};
use kvm_ioctls::Kvm;
use ringfence_backend::iommu::Iommu;
use ringfence_backend::pci::PciFunction;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::VirtioPci;
use ringfence_policies::Invalidation;

use crate::control::EngineHandle;
use crate::flags::{Assignment, DeviceFlag};
use crate::policy_choice::Terms;
use crate::protected::{self, IOMMU_SLOT, ProtectedDevice};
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
mod stock_driver;
mod vcpu;
mod vm;

pub use config::Config;
use devices::{Console, PowerButton};
use halt::{Halt, Reason};
use machine::Machine;

pub struct Engine {
    kvm: Kvm,
    images: boot::Images,
    console: Option<Console>,
    assigned: Vec<ProtectedDevice>,
    /// Where the guest finds the IOMMU, unless every device is hidden from it.
    iommu_address: Option<PciAddress>,
    /// The IOMMU and the disks.
    emulated: Vec<(PciAddress, Arc<dyn PciFunction>)>,
    ram: GuestRam,
    handle: Arc<Handle>,
}

struct Handle {
    vcpus: u8,
    memory_bytes: u64,
    iommu: Arc<Iommu>,
    halt: Arc<Halt>,
    power_button: PowerButton,
    has_guest: AtomicBool,
    disks: Vec<Arc<disk::Image>>,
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
        config: Config,
        devices: &[DeviceFlag],
        terms: Terms,
        assignment: Assignment,
        own_files: &[PathBuf],
    ) -> anyhow::Result<Self> {
        let mut images = boot::Images::open(&config.boot)?;
        let kvm = open_kvm()?;
        let named = devices.iter().map(|device| device.slot);
        let mut slots =
            Slots::reserving(named.chain(config.disks.iter().map(|disk| disk.slot)).flatten())?;
        let visible = devices.iter().any(|device| device.iommu);
        let iommu_slot = visible.then(|| slots.take(IOMMU_SLOT)).transpose()?;
        let iommu_address = iommu_slot.map(|slot| PciAddress::new(slot, 0));

        let mut stock_driver = Invalidation::Strict;
        if visible && !images.is_multiboot() {
            let wanted = terms.policy.settings.invalidation;
            images.start_cmdline_with(stock_driver::word_for(wanted))?;
            if !terms.policy.maps_all_ram() {
                images.change_cmdline(stock_driver::without_passthrough);
            }
            stock_driver = stock_driver::asked_for(&config.boot.cmdline).unwrap_or(wanted);
        }

        let iommu = protected::new_iommu(terms, config.vcpus.into(), Some(stock_driver))?;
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
        let console = config.serial.as_ref().map(|it| Console::open(it, own_files)).transpose()?;
        let (vcpus, (halt, power_button, has_guest)) = (config.vcpus, Default::default());
        let handle =
            Arc::new(Handle { vcpus, memory_bytes, iommu, halt, power_button, has_guest, disks });
        Ok(Self { kvm, images, console, assigned, iommu_address, emulated, ram, handle })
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
        // The process's end closes the devices. vfio-ioctls would panic if a call failed as it did so.
        self.assigned.iter().for_each(|device| std::mem::forget(device.assigned.clone()));
        let halt = &self.handle.halt;
        halt.wait();
        match halt.take() {
            Some(Reason::Exit(code)) => {
                // To withdraw them would wait for the pin.
                std::mem::forget(self.assigned);
                return Ok(code);
            }
            Some(Reason::Failed(error)) => return Err(error),
            Some(Reason::Reset) | None => self.handle.has_guest.store(true, Ordering::Relaxed),
        }
        loop {
            let machine = Machine::start(&self)?;
            halt.wait();
            drop(machine);
            // DMA stops before its mappings go.
            self.assigned.iter().for_each(|assigned| assigned.function.reset());
            self.emulated.iter().for_each(|(_, function)| function.reset());
            match halt.take() {
                Some(Reason::Exit(code)) => return Ok(code),
                Some(Reason::Failed(error)) => return Err(error),
                Some(Reason::Reset) | None => log::info!("the guest reboots"),
            }
        }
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
        let full = self.disks.iter().filter(|disk| disk.is_full.load(Ordering::Relaxed));
        full.map(|disk| disk.path.clone()).collect()
    }

    fn press_power_button(&self) -> bool {
        self.power_button.press();
        self.has_guest.load(Ordering::Relaxed)
    }

    fn stop(&self) {
        self.halt.request(Reason::Exit(0));
    }
}
