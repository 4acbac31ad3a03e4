//! The cloud-hypervisor engine. That program gets ringfence's functions over vfio-user, and its REST
//! API passes through ringfence, so that it never opens a VFIO device itself.

use std::sync::Arc;

use anyhow::Context;

use super::Engine;
use crate::config::EngineFlags;
use crate::process::{Folder, systemd};
use crate::tenant::{GuestControl, Tenant};

mod api;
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
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod holding;
mod http;
mod landlock;
mod log_pipe;
mod monitor;
mod named_files;
mod pipes;
mod plan;
mod plugging;
mod pod;
mod process;
mod proxy;
mod restoring;
mod saving;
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
pub use upstream::Upstream;

/// The name of cloud-hypervisor's own API socket, in the tenant's folder.
pub const VMM_SOCKET: &str = "vmm.sock";

struct CloudHypervisor {
    control: Arc<Control>,
    launcher: Launcher,
    arguments: EngineFlags,
    boots_a_guest: bool,
    restoring: Option<restoring::Restoring>,
    api_socket: Option<ApiSocket>,
    caller: Option<Caller>,
    reader: Reader,
    _monitor: Fifo,
    _folder: Folder,
}

impl Engine for CloudHypervisor {
    fn control(&self) -> Arc<dyn GuestControl> {
        self.control.clone()
    }

    fn boot(&mut self) -> anyhow::Result<()> {
        self.launcher.launch(self.arguments.words())?;
        let restored = self.restoring.take().map(|it| it.run(&self.control.api.upstream));
        restored.transpose().inspect_err(|_| self.control.stop())?;
        if let Some(socket) = &self.api_socket {
            socket.serve(self.control.api.clone()).context("cannot serve --api-socket")?;
        }
        if !self.boots_a_guest {
            systemd::say_ready().context("cannot tell systemd that the API is ready")?;
        }
        Ok(())
    }

    fn run(self: Box<Self>, _: &Tenant) -> anyhow::Result<u8> {
        if let Some(caller) = &self.caller {
            self.control.process.stop_when(|| caller.has_left())?;
        }
        let code = self.control.process.wait();
        drop((self.api_socket, self.reader));
        self.control.api.finish();
        self.control.conclude(code?)
    }
}
