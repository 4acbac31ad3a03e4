//! One boot of the guest. A reboot builds a new KVM machine, so no state of the last one survives.

use std::sync::Arc;

use anyhow::{Context, ensure};
use kvm_ioctls::{DeviceFd, Kvm};
use ringfence_backend::ram::{self, GuestRam};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::acpi::{self, Platform};
use super::backlog::OpenBacklog;
use super::bus::Claim;
use super::cpu::{self, CpuModel};
use super::halt::Halt;
use super::pci::{PciRoot, Windows};
use super::saving::{MachineState, Stateful};
use super::vcpu::Vcpus;
use super::vm::{self, MemorySlot, Vm};
use super::{Embedded, cpu_state, devices, layout};
use crate::config::Pinning;

/// A machine with its kernel loaded, whose vCPUs have not run yet.
pub struct Machine {
    stateful: Stateful,
    vm: Arc<Vm>,
    halt: Arc<Halt>,
    parts: Parts,
}

/// Fields are dropped in order, so the vCPUs stop first.
pub struct RunningMachine {
    pub vcpus: Vcpus,
    _parts: Parts,
}

struct Parts {
    _backlog: OpenBacklog,
    _devices: Vec<Claim>,
    _ram: Vec<MemorySlot>,
    _assigned: DeviceFd,
}

pub fn cpu_model(kvm: &Kvm, vcpus: u8, ram: &GuestRam) -> anyhow::Result<CpuModel> {
    let model = CpuModel::new(kvm, vcpus).context("KVM lists no CPU features")?;
    let address_bits = model.address_bits();
    ensure!(
        ram::end(ram) <= 1 << address_bits,
        "--memory: this host's CPU addresses only {address_bits} bits; give the guest less"
    );
    Ok(model)
}

impl Machine {
    /// A machine that is not `fresh` gets no kernel, and waits for [`Self::load`].
    pub fn build(engine: &Embedded, fresh: bool) -> anyhow::Result<Self> {
        let model = cpu_model(&engine.kvm, engine.control.vcpus, &engine.ram)?;
        let fd = vm::create(&engine.kvm).context("KVM cannot create a machine")?;
        let halt = &engine.control.halt;
        let vm = Vm::new(fd.clone(), halt.clone());
        // The log of writes relies on each region's slot having its index.
        let ram = engine.ram.iter().map(|region| vm.map(region.start_addr().0, region.get_mmap()));
        let ram = ram.collect::<Result<_, _>>().context("KVM cannot take the guest's RAM")?;

        let assigned = &engine.assigned;
        let files = assigned.iter().map(|device| device.assigned.file_for_kvm());
        let _assigned =
            vm::announce_devices(&fd, files).context("KVM refuses the assigned devices")?;
        let behind_iommu = assigned.iter().filter(|device| device.spec.iommu);
        let platform = Platform {
            vcpus: engine.control.vcpus,
            serial: engine.serial.is_some(),
            pci_high: layout::pci_high(ram::end(&engine.ram), model.address_bits()),
            iommu: engine.iommu_address,
            endpoints: behind_iommu.map(|device| device.address).collect(),
        };
        let images = engine.control.images.lock();
        let entry = fresh.then(|| images.load(&engine.ram)).transpose()?;
        fresh.then(|| acpi::write_tables(&engine.ram, &platform)).transpose()?;

        let assigned =
            assigned.iter().map(|protected| (protected.address, protected.function.clone()));
        let functions = assigned.chain(engine.emulated.iter().cloned());
        let holes = layout::memory_holes(engine.control.memory_bytes, model.address_bits());
        let windows = Windows::new(platform.pci_high, holes);
        let (pci, mut claims) = PciRoot::install(&vm, functions.collect(), windows, halt)?;
        engine.assigned.iter().try_for_each(|device| device.assigned.check_config_access())?;
        claims.extend(devices::install_power(&vm, &engine.ram, halt)?);
        engine.control.power_button.install(&vm).context("KVM refuses the power button")?;
        claims.push(devices::install_pvpanic(&vm, engine.life.crash_watcher())?);
        if let Some(serial) = &engine.serial {
            claims.push(serial.install(&vm, fresh)?);
        }
        if images.is_multiboot() {
            let memory_bytes = engine.control.memory_bytes;
            claims.extend(devices::install_test_devices(
                &vm,
                &fd,
                engine.control.vcpus,
                memory_bytes,
                halt,
            )?);
        }

        let mut vcpus = Vec::new();
        for id in 0..engine.control.vcpus {
            let vcpu = fd.create_vcpu(id.into()).context("KVM cannot create a vCPU")?;
            if fresh {
                model.configure(&vcpu, id).context("KVM refuses a vCPU's first state")?;
            }
            vcpus.push(vcpu);
        }
        let entered = entry.iter().try_for_each(|entry| cpu::enter(&vcpus[0], &engine.ram, entry));
        entered.context("KVM refuses the kernel's entry")?;
        let backlog = vm.backlog.open(&vcpus[0]).context("KVM has no ring of coalesced writes")?;
        let parts = Parts { _backlog: backlog, _devices: claims, _ram: ram, _assigned };
        let stateful = Stateful {
            vm: fd,
            vcpus: vcpus.into_iter().map(|vcpu| Arc::new(vcpu.into())).collect(),
            msr_numbers: cpu_state::msr_numbers(&engine.kvm).context("KVM lists no registers")?,
            pci,
            emulated: engine.emulated.iter().map(|(address, _)| *address).collect(),
            serial: engine.serial.clone(),
        };
        Ok(Self { stateful, vm, halt: halt.clone(), parts })
    }

    pub fn load(&self, state: MachineState) -> anyhow::Result<()> {
        self.stateful.load(state).context("cannot restore the guest")
    }

    pub fn start(self, pinning: &Pinning) -> anyhow::Result<(RunningMachine, Stateful)> {
        let vcpus = Vcpus::start(&self.stateful.vcpus, &self.vm, &self.halt, pinning);
        let vcpus = vcpus.context("cannot start the vCPU threads")?;
        Ok((RunningMachine { vcpus, _parts: self.parts }, self.stateful))
    }
}
