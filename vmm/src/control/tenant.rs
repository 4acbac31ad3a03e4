//! A running tenant, as its control plane knows it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ringfence_backend::iommu::Iommu;

use super::api::TenantStatus;
use super::{Label, Labels, TenantName};

const STOP_PATIENCE: Duration = Duration::from_secs(20);

/// What the control plane needs of a running engine.
pub trait EngineHandle: Send + Sync {
    fn name(&self) -> &'static str;
    fn vcpus(&self) -> u16;
    fn memory_bytes(&self) -> u64;
    fn iommu(&self) -> Arc<Iommu>;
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
    failure: OnceLock<String>,
}

impl Tenant {
    pub fn new(
        name: TenantName,
        labels: &[Label],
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
            failure: OnceLock::new(),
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
            protection: self.engine.iommu().status(),
        }
    }

    pub async fn stop(&self) {
        self.engine.stop();
        tokio::time::sleep(STOP_PATIENCE).await;
        // The end of the process ends the guest and its DMA, whatever is stuck.
        log::error!("the tenant did not stop within {STOP_PATIENCE:?}, and is cut off");
        std::process::exit(1);
    }

    pub async fn fail(&self, reason: String) {
        self.failure.get_or_init(|| reason);
        self.stop().await;
    }

    /// For when the engine has ended.
    pub fn check_failure(&self) -> anyhow::Result<()> {
        self.failure.get().map_or(Ok(()), |reason| anyhow::bail!("{reason}"))
    }
}
