//! A tenant's control socket: HTTP and JSON, off the guest's path.

use std::sync::Arc;

use ringfence_backend::iommu::Iommu;
use ringfence_backend::iommu::status::Protection;
use serde::{Deserialize, Serialize};

mod client;
mod name;
mod server;
mod socket;

pub use client::status;
pub use name::TenantName;
pub use server::serve;
pub use socket::{Folder, Socket};

const STATUS_ROUTE: &str = "/api/v1/tenant.status";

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
}

#[derive(Deserialize, Serialize)]
pub struct TenantStatus {
    pub name: String,
    pub pid: u32,
    pub engine: String,
    pub vcpus: u16,
    pub memory_bytes: u64,
    #[serde(flatten)]
    pub protection: Protection,
}

impl Tenant {
    fn status(&self) -> TenantStatus {
        TenantStatus {
            name: self.name.to_string(),
            pid: std::process::id(),
            engine: self.engine.name().into(),
            vcpus: self.engine.vcpus(),
            memory_bytes: self.engine.memory_bytes(),
            protection: self.engine.iommu().status(),
        }
    }
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
