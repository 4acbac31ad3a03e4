//! The cloud-hypervisor engine. It gets our functions over vfio-user, and its REST API passes
//! through us, so that it never opens a VFIO device itself.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use ringfence_backend::iommu::Iommu;

use crate::control::{EngineHandle, Folder};
use crate::export::Exports;
use crate::flags::{Assignment, DeviceFlag, MachineFlags};
use crate::outcome::Ending;
use crate::policy_choice::PolicyChoice;
use crate::sandbox::{Files, confine_server, has_landlock};

mod api;
mod binary;
mod command_line;
mod disks;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod http;
mod landlock;
mod log_pipe;
mod named_files;
mod process;
mod proxy;
mod room;
mod snapshot;
mod upstream;
mod vm_config;
mod vm_files;

use api::Api;
pub use binary::Binary;
pub use named_files::NamedFiles;
pub use process::Launcher;
use process::Process;
use proxy::ApiSocket;
pub use upstream::Upstream;

/// By then cloud-hypervisor has acted on a signal, and answers no more.
const SIGNAL_DELIVERY: Duration = Duration::from_millis(200);

pub struct Config {
    pub machine: MachineFlags,
    pub passed_on: Vec<OsString>,
    pub api_socket: Option<String>,
    /// Whether the caller takes us for cloud-hypervisor.
    pub standing_in: bool,
    pub assignment: Assignment,
    pub sandboxed: bool,
}

impl Config {
    /// Where a tenant may name its own policy.
    pub fn words(&self) -> anyhow::Result<String> {
        Ok(command_line::shape(self)?.words)
    }
}

pub struct Engine {
    handle: Arc<Handle>,
    api_socket: Option<ApiSocket>,
    _folder: Folder,
}

struct Handle {
    process: Process,
    api: Arc<Api>,
    /// Until a stop has shown that its signal was for us alone.
    may_share_signal: AtomicBool,
    is_stopping: AtomicBool,
}

impl Engine {
    pub fn start(
        launcher: Launcher,
        mut config: Config,
        named: NamedFiles,
        devices: &[DeviceFlag],
        policies: PolicyChoice,
        folder: Folder,
        mut files: Files,
    ) -> anyhow::Result<Self> {
        let shape = command_line::shape(&config)?;
        ensure!(
            command_line::boots(&config) || (config.api_socket.is_some() && devices.is_empty()),
            "there is nothing to boot; give --kernel or --firmware"
        );
        if !devices.is_empty() {
            shape.check_takes_devices()?;
        }
        let api_socket = config.api_socket.as_deref().map(ApiSocket::open).transpose()?;
        let landlock = config.sandboxed.then(landlock::Rules::new);
        let landlock = landlock.transpose().context("cannot list / for Landlock")?;
        let its_landlock = landlock.clone().filter(|_| has_landlock());
        if config.sandboxed {
            if let Some(ApiSocket::Made(socket)) = &api_socket {
                files.remove(&socket.path);
            }
            if let Some(rules) = landlock.as_ref().filter(|_| api_socket.is_some()) {
                rules.open_to(&mut files);
                command_line::landlock_paths(&config)
                    .into_iter()
                    .for_each(|path| files.share(path));
            }
            confine_server(files, &folder.0)?;
        }
        let mut exports = Exports::new(
            &folder.0,
            policies.for_tenant(&shape.words)?,
            shape.vcpus,
            config.assignment,
        )?;
        let offers = exports.add(devices, &shape.used_slots, shape.memory_bytes)?;

        let files = named.hand_over(&mut config, &folder.0)?;
        let api = Arc::new(Api::new(&folder.0, exports, files, policies, its_landlock.clone()));
        let mut arguments = command_line::arguments(&config, &offers, &api.upstream.path)?;
        arguments.extend(
            its_landlock.iter().flat_map(|rules| command_line::landlock_flags(&config, rules)),
        );
        room::start_watching(api.clone()).context("cannot watch the disks' room")?;
        let process = launcher.launch(arguments)?;
        if let Some(socket) = &api_socket {
            socket.serve(api.clone()).context("cannot serve --api-socket")?;
        }
        let handle = Arc::new(Handle {
            process,
            api,
            may_share_signal: (!config.standing_in && command_line::needs_our_session(&config))
                .into(),
            is_stopping: false.into(),
        });
        Ok(Self { handle, api_socket, _folder: folder })
    }

    pub fn handle(&self) -> Arc<dyn EngineHandle> {
        self.handle.clone()
    }

    /// Returns cloud-hypervisor's exit code.
    pub fn wait(self) -> anyhow::Result<u8> {
        let code = self.handle.process.wait();
        drop(self.api_socket);
        self.handle.api.finish();
        if self.handle.is_stopping.load(Relaxed) && self.handle.may_share_signal.load(Relaxed) {
            let reason = "the signal reached cloud-hypervisor too, which cuts a guest off; use `ringfence stop`";
            return Err(Ending::TimedOut.because(reason));
        }
        code
    }
}

impl EngineHandle for Handle {
    fn name(&self) -> &'static str {
        "cloud-hypervisor"
    }

    fn vcpus(&self) -> u16 {
        self.api.shared().vcpus
    }

    fn memory_bytes(&self) -> u64 {
        self.api.shared().ram.bytes()
    }

    fn iommu(&self) -> Arc<Iommu> {
        self.api.shared().iommu.clone()
    }

    fn full_disks(&self) -> Vec<PathBuf> {
        self.api.files.full_disks()
    }

    fn press_power_button(&self) -> bool {
        if !self.is_stopping.swap(true, Relaxed) && self.may_share_signal.load(Relaxed) {
            thread::sleep(SIGNAL_DELIVERY);
            self.may_share_signal.store(self.api.upstream.info().is_err(), Relaxed);
        }
        self.api.upstream.press_power_button(self.full_disks().is_empty())
    }

    fn stop(&self) {
        self.process.stop();
    }
}
