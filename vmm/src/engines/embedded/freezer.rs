//! The embedded engine's part in saving or moving its guest.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::written::PageSet;
use serde_json::{Value, json};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::Control;
use crate::host::disk::GoOn;
use crate::tenant::power::comes_true;
use crate::tenant::snapshot::{self, Frozen};

const PAUSE_PATIENCE: Duration = Duration::from_secs(20);

/// KVM logs the vCPUs' writes until this is dropped.
struct WriteLog {
    vm: Arc<VmFd>,
    ram: Arc<GuestRam>,
}

impl WriteLog {
    #[allow(unsafe_code)]
    fn set_flags(&self, flags: u32) -> Result<(), kvm_ioctls::Error> {
        (0..).zip(self.ram.iter()).try_for_each(|(slot, region)| {
            let (guest_phys_addr, memory_size) = (region.start_addr().0, region.len());
            let userspace_addr = region.as_ptr() as u64;
            let slot = kvm_userspace_memory_region {
                slot,
                flags,
                guest_phys_addr,
                memory_size,
                userspace_addr,
            };
            // SAFETY: the slot has this memory already, unless its boot has ended and no vCPU runs in it.
            unsafe { self.vm.set_user_memory_region(slot) }
        })
    }

    fn collect(&self, pages: &mut PageSet) -> anyhow::Result<()> {
        for (slot, region) in (0..).zip(self.ram.iter()) {
            let words = self
                .vm
                .get_dirty_log(slot, region.len() as usize)
                .context("KVM has no log of writes")?;
            pages.insert_bitmap(region.start_addr().0, &words);
        }
        Ok(())
    }
}

impl Drop for WriteLog {
    fn drop(&mut self) {
        self.set_flags(0)
            .unwrap_or_else(|error| log::warn!("KVM goes on logging the guest's writes: {error}"));
    }
}

pub struct Freezer {
    control: Arc<Control>,
    log: Option<WriteLog>,
}

impl Freezer {
    pub fn new(control: Arc<Control>) -> anyhow::Result<Self> {
        ensure!(
            !control.has_disk_server,
            "a vhost-user server has one of its disks, whose state cannot be saved"
        );
        Ok(Self { control, log: None })
    }
}

impl snapshot::Freezer for Freezer {
    fn disks(&self) -> anyhow::Result<Vec<File>> {
        Ok(self.control.disks.iter().map(|disk| disk.try_clone_file()).collect::<Result<_, _>>()?)
    }

    fn layout(&mut self) -> anyhow::Result<Value> {
        Ok(json!(self.control.cpu_features))
    }

    fn log_writes(&mut self) -> anyhow::Result<()> {
        let vm = self.control.stateful.lock().as_ref().context("its guest has ended")?.vm.clone();
        let log = self.log.insert(WriteLog { vm, ram: self.control.iommu.ram() });
        log.set_flags(KVM_MEM_LOG_DIRTY_PAGES).context("KVM cannot log the guest's writes")
    }

    fn collect(&mut self, pages: &mut PageSet, _: GoOn) -> anyhow::Result<()> {
        self.log.iter().try_for_each(|log| log.collect(pages))
    }

    fn freeze(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<Frozen> {
        let Control { halt, life, disks, stateful, .. } = &*self.control;
        halt.poke();
        ensure!(comes_true(PAUSE_PATIENCE, || life.is_still()), "its vCPUs have not stopped");
        disks.iter().try_for_each(|disk| disk.freeze())?;
        let state = stateful.lock().as_ref().context("its guest has ended")?.save()?;
        // Reading a vCPU's state can make KVM write to the guest.
        self.collect(pages, go_on)?;
        Ok(Frozen { layout: self.layout()?, state: json!(state) })
    }

    fn let_go(&mut self, _: bool) -> anyhow::Result<()> {
        self.control.disks.iter().try_for_each(|disk| disk.unlock())
    }

    fn thaw(&mut self) -> anyhow::Result<()> {
        self.log = None;
        self.control.disks.iter().try_for_each(|disk| disk.lock().map(|()| disk.gate.open()))
    }
}
