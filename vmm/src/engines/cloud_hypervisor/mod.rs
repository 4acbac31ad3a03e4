//! The cloud-hypervisor engine. That program gets ringfence's functions over vfio-user, and its REST
//! API passes through ringfence, so that it never opens a VFIO device itself.

use std::sync::Arc;

use anyhow::Context;

use super::Engine;
use crate::config::EngineFlags;
use crate::process::{Folder, systemd};
use crate::tenant::snapshot::Saved;
use crate::tenant::{GuestControl, Tenant};

mod adapting;
mod api;
mod arrival;
mod before_v53;
mod binary;
mod boot_links;
mod caller;
mod cgroup;
mod command_line;
mod consoles;
mod control;
mod disks;
pub mod foreign;
mod freezer;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod holding;
mod http;
mod landlock;
mod log_pipe;
mod migration;
mod monitor;
mod moving_calls;
mod named_files;
mod new_vmm;
mod pipes;
mod plan;
mod plugging;
pub mod pod;
mod process;
mod proxy;
mod receiver;
mod replacing;
mod sender;
mod serial_port;
mod served_disk;
mod snapshot;
mod upstream;
mod vm_config;
mod vm_files;
mod vmm_log;

use caller::Caller;
pub use cgroup::move_parent_when_told;
use control::Control;
pub use monitor::answer_callers_pipe;
use pipes::{Fifo, Reader};
pub use plan::Plan;
pub use pod::Pod;
use process::Launcher;
use proxy::ApiSocket;
use receiver::Receiver;
pub use upstream::Upstream;

/// The name of cloud-hypervisor's own API socket, in the tenant's folder.
pub const VMM_SOCKET: &str = "vmm.sock";

struct CloudHypervisor {
    control: Arc<Control>,
    launcher: Launcher,
    arguments: EngineFlags,
    boots_a_guest: bool,
    /// The guest to go on with, and its VM as this tenant has it.
    saved: Option<(Saved, migration::Layout)>,
    api_socket: Option<ApiSocket>,
    caller: Option<Caller>,
    reader: Reader,
    _monitor: Fifo,
    _folder: Folder,
}

impl CloudHypervisor {
    /// Returns once the devices are closed, which a tenant that still has the guest waits for.
    fn give_up(&self) {
        let process = &self.control.vmm.load().process;
        // An orderly end would let its devices run once more.
        process.kill();
        // The failure that has led here is the one to report.
        let _ = process.wait();
        self.control.api.finish();
    }
}

impl Engine for CloudHypervisor {
    fn control(&self) -> Arc<dyn GuestControl> {
        self.control.clone()
    }

    fn boot(&mut self, tenant: &Arc<Tenant>) -> anyhow::Result<()> {
        let api = &self.control.api;
        api.tenant.get_or_init(|| Arc::downgrade(tenant));
        self.launcher.launch(self.arguments.words())?;
        if let Some((saved, layout)) = self.saved.take() {
            let mut receiver =
                Receiver::connect(&api.upstream, &api.folder).inspect_err(|_| self.give_up())?;
            arrival::take_in(api, &mut receiver, tenant, saved, &layout, true)
                .inspect_err(|_| self.give_up())?;
        }
        if let Some(socket) = &self.api_socket {
            socket.serve(self.control.api.clone()).context("cannot serve --api-socket")?;
        }
        if !self.boots_a_guest {
            systemd::say_ready().context("cannot tell systemd that the API is ready")?;
        }
        Ok(())
    }

    fn run(self: Box<Self>, _: &Arc<Tenant>) -> anyhow::Result<u8> {
        if let Some(caller) = &self.caller {
            self.control.vmm.load_full().process.stop_when(|| caller.has_left())?;
        }
        let code = loop {
            let vmm = self.control.vmm.load_full();
            let code = vmm.process.wait();
            if Arc::ptr_eq(&vmm, &self.control.vmm.load()) {
                break code;
            }
        };
        drop((self.api_socket, self.reader));
        self.control.api.finish();
        self.control.conclude(code?)
    }
}
