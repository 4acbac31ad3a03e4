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

use crate::console::{Attached, SerialMode};
use crate::control::{EngineHandle, Folder};
use crate::export::Exports;
use crate::flags::{Assignment, DeviceFlag, MachineFlags, open_boot_file};
use crate::life::Life;
use crate::outcome::Ending;
use crate::policy_choice::PolicyChoice;
use crate::sandbox::{Files, confine_server, has_landlock};

mod api;
mod binary;
mod caller;
mod cgroup;
mod command_line;
mod consoles;
mod disks;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod holding;
mod http;
mod its_log;
mod landlock;
mod log_pipe;
mod monitor;
mod named_files;
mod pipes;
mod pod;
mod process;
mod proxy;
mod resizing;
mod snapshot;
mod upstream;
mod vm_config;
mod vm_files;

use api::Api;
pub use binary::Binary;
use caller::Caller;
pub use cgroup::move_parent_when_told;
use monitor::Happening;
pub use monitor::answer_callers_pipe;
use named_files::{HandedOver, NamedFiles};
use pipes::{Fifo, Reader};
pub use pod::Pod;
use process::{Launcher, Process};
use proxy::ApiSocket;
pub use upstream::Upstream;
pub use vm_config::Shape;

/// By then cloud-hypervisor has acted on a signal, and answers no more.
const SIGNAL_DELIVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Config {
    pub machine: MachineFlags,
    pub passed_on: Vec<OsString>,
    pub api_socket: Option<String>,
    /// Whether the caller takes us for cloud-hypervisor.
    pub standing_in: bool,
    /// Whether that caller is a pod's shim.
    pub runs_a_pod: bool,
    pub assignment: Assignment,
    pub sandboxed: bool,
    /// Whether its standard input and output are ringfence's ends of the serial port.
    pub has_our_stdio: bool,
    pub has_devices: bool,
    /// As its [`Binary`] is.
    pub is_fully_steered: bool,
}

impl Config {
    /// A tenant file may have its balloon among the engine's flags.
    pub fn with_one_balloon(mut self) -> Self {
        let passed_on = command_line::take_flag(&mut self, "--balloon");
        self.machine.balloon = self.machine.balloon.or(passed_on);
        self
    }

    pub fn shape(&self) -> anyhow::Result<Shape> {
        command_line::shape(self)
    }

    pub fn boots(&self) -> bool {
        command_line::boots(self)
    }

    pub fn is_serial_heard(&self) -> bool {
        consoles::is_serial_heard(self)
    }

    /// Whether nobody but ringfence makes, stops or inspects the VM, not even its guest's power-off.
    fn is_only_client(&self) -> bool {
        self.boots() && !self.standing_in && self.api_socket.is_none()
    }

    /// Then the guest can boot again. The answer is known only once the engine starts.
    fn outlasts_a_power_off(&self) -> bool {
        self.is_fully_steered && self.is_only_client()
    }

    /// All that can be refused without opening a device or claiming a file.
    pub fn check(&self, devices: &[DeviceFlag], own_files: &[PathBuf]) -> anyhow::Result<()> {
        ensure!(
            self.boots() || (self.api_socket.is_some() && devices.is_empty()),
            "there is nothing to boot; give --kernel or --firmware"
        );
        if !devices.is_empty() {
            self.shape()?.check_takes_devices()?;
        }
        for (flag, path) in
            [("--kernel", &self.machine.kernel), ("--initramfs", &self.machine.initramfs)]
        {
            path.as_deref().map(|path| open_boot_file(flag, path)).transpose()?;
        }
        NamedFiles::check(self, own_files)
    }
}

pub struct Engine {
    handle: Arc<Handle>,
    api_socket: Option<ApiSocket>,
    caller: Option<Caller>,
    reader: Reader,
    _serial: Option<Attached>,
    _monitor: Fifo,
    _folder: Folder,
}

/// What a tenant has apart from its engine.
pub struct Surroundings<'a> {
    pub devices: &'a [DeviceFlag],
    pub policies: PolicyChoice,
    /// Those that a log must not be written to.
    pub own_files: &'a [PathBuf],
    pub folder: Folder,
    pub files: Files,
    pub life: Arc<Life>,
}

struct Handle {
    process: Process,
    api: Arc<Api>,
    /// Until a stop has shown that its signal was for us alone.
    may_share_signal: AtomicBool,
    is_stopping: AtomicBool,
    outlasts_a_power_off: bool,
}

impl Engine {
    /// Call it before starting threads. It forks.
    pub fn start(binary: Binary, mut config: Config, around: Surroundings) -> anyhow::Result<Self> {
        let Surroundings { devices, policies, own_files, folder, mut files, life } = around;
        config.is_fully_steered = binary.is_fully_steered;
        let locator =
            (!binary.is_fully_steered).then(|| Upstream::locator(folder.0.join(api::SOCKET)));
        if let Ok(SerialMode::Socket(path)) = SerialMode::parse(config.machine.serial.as_deref()) {
            files.remove(&path);
        }
        let shim = Caller::shim(&config).context("cannot watch the pod's shim")?;
        let pipe = monitor::callers_pipe(&config);
        let (shape, mut named) = (config.shape()?, NamedFiles::open(&mut config, own_files)?);
        // A caller that takes us for cloud-hypervisor reads that program's log itself.
        let log = (!config.standing_in).then(its_log::pipe).transpose();
        let (log, errors) = log.context("cannot make a pipe for cloud-hypervisor's log")?.unzip();
        let launcher = Launcher::new(binary, &config, &named.made, named.stdio.take(), errors)?;
        let api_socket = config.api_socket.as_deref().map(ApiSocket::open).transpose()?;
        let caller = shim.or_else(|| Caller::by_files(api_socket.as_ref()?, pipe?));
        let follower =
            (config.standing_in && !config.boots()).then(cgroup::Follower::start).transpose();
        let follower = follower.context("cannot prepare to follow cloud-hypervisor's cgroup")?;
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
        crate::logging::stop_waiting()?;
        let mut exports = Exports::new(
            &folder.0,
            policies.for_tenant(&shape.words)?,
            shape.sizing,
            config.assignment,
            locator.clone(),
            &life,
        )?;
        if shape.has_foreign_dma {
            exports.shared.iommu.keep_all_memory(vm_config::FOREIGN_DMA);
        }
        let offers = exports.add(devices, &shape.used_slots, shape.memory_bytes)?;

        let HandedOver { files, mut monitor, serial } =
            named.hand_over(&mut config, &folder.0, &life.console)?;
        let (fifo, events) = Fifo::make(&folder.0.join("events.pipe"))
            .context("cannot make the event monitor's pipe")?;
        let api = Arc::new(Api::new(
            &folder.0,
            exports,
            files,
            policies,
            its_landlock.clone(),
            locator,
            life,
        ));
        *api.follower.lock() = follower;
        let mut arguments = command_line::arguments(&config, &offers, &api.upstream.path)?;
        arguments.extend(
            its_landlock.iter().flat_map(|rules| command_line::landlock_flags(&config, rules)),
        );
        arguments.extend(command_line::life_flags(&config, &fifo.0));
        if !config.is_fully_steered {
            arguments = command_line::with_lists_joined(arguments);
        }
        holding::start(api.clone()).context("cannot watch the disks' room")?;
        let process = launcher.launch(arguments)?;
        if let Some(socket) = &api_socket {
            socket.serve(api.clone()).context("cannot serve --api-socket")?;
        }
        let handle = Arc::new(Handle {
            process,
            api,
            may_share_signal: (!config.standing_in && consoles::needs_our_session(&config)).into(),
            is_stopping: false.into(),
            outlasts_a_power_off: config.outlasts_a_power_off(),
        });
        let ((serial, _serial), following) = (serial.unzip(), handle.clone());
        let follow =
            move |bytes: &[u8]| monitor.read(bytes).into_iter().for_each(|it| following.follow(it));
        let sources =
            serial.into_iter().chain(log).chain([(events, Box::new(follow) as _)]).collect();
        let reader = Reader::start(sources).context("cannot follow cloud-hypervisor's events")?;
        Ok(Self { handle, api_socket, caller, reader, _serial, _monitor: fifo, _folder: folder })
    }

    pub fn handle(&self) -> Arc<dyn EngineHandle> {
        self.handle.clone()
    }

    /// Returns cloud-hypervisor's exit code.
    pub fn wait(self) -> anyhow::Result<u8> {
        if let Some(caller) = &self.caller {
            self.handle.process.stop_when(|| caller.has_left())?;
        }
        let code = self.handle.process.wait();
        drop((self.api_socket, self.reader));
        self.handle.api.finish();
        if self.handle.is_stopping.load(Relaxed) && self.handle.may_share_signal.load(Relaxed) {
            let reason = "the signal reached cloud-hypervisor too, which cuts a guest off; use `ringfence stop`";
            return Err(Ending::TimedOut.because(reason));
        }
        code
    }
}

impl Handle {
    fn follow(&self, happening: &Happening) {
        let life = &self.api.life;
        match *happening {
            Happening::Boot => {
                self.api.shared().find_devices();
                life.note_boot();
            }
            Happening::Still(is_still) => life.note_still(is_still),
            Happening::Crash(crash) => life.crash_watcher()(Some(crash)),
            // cloud-hypervisor cannot be kept from starting the next boot, which ends at once.
            Happening::Reset if !life.note_reset() => self.stop(),
            Happening::Reset => {}
            Happening::PowerOff => {
                let boots_again = life.note_power_off()
                    && self.outlasts_a_power_off
                    && self.api.upstream.does("vm.boot");
                if self.outlasts_a_power_off && !boots_again {
                    self.stop();
                }
            }
        }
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
        let is_for_a_stop = !self.api.life.awaits_reboot();
        if is_for_a_stop
            && !self.is_stopping.swap(true, Relaxed)
            && self.may_share_signal.load(Relaxed)
        {
            thread::sleep(SIGNAL_DELIVERY);
            self.may_share_signal.store(self.api.upstream.info().is_err(), Relaxed);
        }
        self.api.upstream.press_power_button(self.full_disks().is_empty())
    }

    fn outlasts_a_power_off(&self) -> bool {
        self.outlasts_a_power_off
    }

    fn reset(&self) -> anyhow::Result<()> {
        let response = self.api.upstream.call("PUT", "vm.reboot", None)?;
        ensure!(
            response.is_success(),
            "cloud-hypervisor says: {}",
            String::from_utf8_lossy(&response.body)
        );
        Ok(())
    }

    fn resume(&self) {
        let Api { life, upstream, files, .. } = &*self.api;
        if !life.holds_guest() && files.full_disks().is_empty() && upstream.is("Paused") {
            upstream.does("vm.resume");
        }
    }

    fn stop(&self) {
        self.process.stop();
    }
}
