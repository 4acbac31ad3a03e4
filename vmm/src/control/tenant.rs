//! A running tenant, as its control plane knows it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use ringfence_backend::iommu::Iommu;

use super::api::TenantStatus;
use super::stop::Stop;
use super::{Label, Labels, TenantName};

/// What the control plane needs of a running engine.
pub trait EngineHandle: Send + Sync {
    fn name(&self) -> &'static str;
    fn vcpus(&self) -> u16;
    fn memory_bytes(&self) -> u64;
    fn iommu(&self) -> Arc<Iommu>;
    /// The images that the guest cannot write until the host has room.
    fn full_disks(&self) -> Vec<PathBuf> {
        Vec::new()
    }
    /// Asks the guest to power off. Returns whether there still is one. It may block.
    fn press_power_button(&self) -> bool;
    /// Ends the tenant without waiting for its guest.
    fn stop(&self);
}

pub struct Tenant {
    pub name: TenantName,
    pub engine: Arc<dyn EngineHandle>,
    pub exits_per_second: AtomicU64,
    pub hears_faults: AtomicBool,
    labels: Labels,
    file: Option<PathBuf>,
    pub(super) stop: Stop,
}

impl Tenant {
    pub fn new(
        name: TenantName,
        labels: &[Label],
        stop_timeout: Option<Duration>,
        file: Option<PathBuf>,
        engine: Arc<dyn EngineHandle>,
    ) -> Self {
        let labels = labels.iter().map(|label| (label.key.clone(), label.value.clone())).collect();
        Self {
            name,
            engine,
            exits_per_second: 0.into(),
            hears_faults: false.into(),
            labels,
            file,
            stop: Stop::new(stop_timeout),
        }
    }

    pub fn status(&self) -> TenantStatus {
        TenantStatus {
            name: self.name.to_string(),
            labels: self.labels.clone(),
            file: self.file.clone(),
            pid: std::process::id(),
            engine: self.engine.name().into(),
            vcpus: self.engine.vcpus(),
            memory_bytes: self.engine.memory_bytes(),
            exits_per_second: self.exits_per_second.load(Ordering::Relaxed),
            stopping: self.stop.has_begun(),
            full_disks: self.full_disks(),
            protection: self.engine.iommu().status(),
        }
    }

    pub(super) fn full_disks(&self) -> Vec<String> {
        self.engine.full_disks().iter().map(|path| path.display().to_string()).collect()
    }
}
