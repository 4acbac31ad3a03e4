//! The engines that run a guest, and the one way in which all of them are launched.
//!
//! An engine's life has these steps, in this order:
//!
//! 1. [`plan`] refuses what this engine cannot do with a spec. It opens no device and changes nothing.
//! 2. [`EnginePlan::build`] opens the devices and files, and closes the file sandbox. No guest runs yet.
//! 3. The tenant's control socket starts, and uses [`Engine::control`] from now on.
//! 4. [`Engine::boot`] lets the guest start.
//! 5. [`Engine::run`] returns when the guest has ended. It stops the devices before it unmaps their memory.

use std::sync::Arc;

use crate::config::{Checked, EngineName, TenantSpec};
use crate::confine::sandbox::Files;
use crate::process::Folder;
use crate::tenant::life::Life;
use crate::tenant::snapshot::Saved;
use crate::tenant::{GuestControl, Tenant};

mod boot_files;
pub mod cloud_hypervisor;
pub mod embedded;
mod helper;
mod launch;
mod raw_disk;
mod serve;
mod successor;
mod vfio_user;
mod vhost_user;

pub use launch::{launch, rehearse};
pub use successor::Predecessor;
pub use vfio_user::Offer;

/// What the launch has prepared for an engine.
struct Site<'a> {
    life: Arc<Life>,
    /// The files that every tenant's sandbox allows. The engine adds its own.
    files: Files,
    /// The tenant's private folder. The launch makes one if the plan needs it.
    folder: Option<Folder>,
    announce: Announce<'a>,
    /// The guest to go on with, in place of a first boot.
    saved: Option<Saved>,
    /// `None` for a tenant that cannot be upgraded.
    successor: Option<successor::Successor>,
}

/// Tells the operator which sockets to give another VMM, and with which flags.
pub type Announce<'a> = &'a dyn Fn(&[Offer], &str) -> std::io::Result<()>;

trait EnginePlan {
    fn checked(&self) -> &Checked;
    /// Whether the engine has sockets of its own, in the tenant's private folder.
    fn needs_folder(&self) -> bool {
        true
    }
    /// Whether what the guest prints on its serial port passes through ringfence.
    fn hears_serial(&self) -> bool;
    /// Finds for `--check` what a launch would find out by going on.
    fn rehearse(&self) -> anyhow::Result<()> {
        Ok(())
    }
    /// Call it before starting threads, because it may fork.
    fn build<'a>(self: Box<Self>, site: Site<'a>) -> anyhow::Result<Box<dyn Engine + 'a>>;
}

trait Engine {
    fn control(&self) -> Arc<dyn GuestControl>;
    fn boot(&mut self, tenant: &Arc<Tenant>) -> anyhow::Result<()>;
    /// Returns the engine's exit code, which the tenant turns into its own.
    fn run(self: Box<Self>, tenant: &Arc<Tenant>) -> anyhow::Result<u8>;
}

fn plan(spec: TenantSpec) -> anyhow::Result<Box<dyn EnginePlan>> {
    Ok(match spec.engine_name() {
        EngineName::Embedded => Box::new(embedded::Plan::new(spec)?),
        EngineName::CloudHypervisor => Box::new(cloud_hypervisor::Plan::new(spec)?),
        EngineName::External => Box::new(serve::Plan::new(spec)?),
    })
}
