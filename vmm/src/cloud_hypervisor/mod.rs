//! The cloud-hypervisor engine. It gets our functions over vfio-user, and its REST API passes
//! through us, so that it never opens a VFIO device itself.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};

use crate::boot_files::{BootFile, Opener};
use crate::console::{Attached, SerialMode};
use crate::control::{EngineHandle, Folder};
use crate::disk_file::check_each_is_given_once;
use crate::export::Exports;
use crate::flags::{Assignment, DeviceFlag, MachineFlags, open_boot_file};
use crate::life::Life;
use crate::policy_choice::PolicyChoice;
use crate::sandbox::{Files, confine_server, has_landlock};

pub mod anothers;
mod api;
mod binary;
mod boot_links;
mod caller;
mod cgroup;
mod command_line;
mod consoles;
mod disks;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod handle;
mod holding;
mod http;
mod its_log;
mod known_flags;
mod landlock;
mod log_pipe;
mod monitor;
mod named_files;
mod pipes;
mod pod;
mod process;
mod proxy;
mod resizing;
mod served_disk;
mod snapshot;
mod upstream;
mod vm_config;
mod vm_files;

use api::Api;
pub use binary::Binary;
use boot_links::BootLinks;
use caller::Caller;
pub use cgroup::move_parent_when_told;
use handle::{AtPowerOff, Handle};
pub use known_flags::{KnownFlags, long_name, split_flags};
pub use monitor::answer_callers_pipe;
use named_files::{HandedOver, NamedFiles};
use pipes::{Fifo, Reader};
pub use pod::Pod;
use process::Launcher;
pub use process::shield_from_sigterm;
use proxy::ApiSocket;
pub use upstream::Upstream;
pub use vm_config::Shape;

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

    /// The answer is known only once the engine starts.
    fn at_power_off(&self) -> AtPowerOff {
        match self.is_fully_steered && !self.standing_in {
            false => AtPowerOff::Ends,
            _ if self.api_socket.is_some() && command_line::has_flag(self, "--no-shutdown") => {
                AtPowerOff::StaysForClient
            }
            true => AtPowerOff::Stays,
        }
    }

    pub fn boot_files(&self) -> Vec<BootFile> {
        let firmware = command_line::passed_words(self).filter(|word| word.flag == "--firmware");
        let firmware = firmware.filter_map(|word| Some(("--firmware", word.value?.into())));
        self.machine.boot_files().chain(firmware).collect()
    }

    /// All that can be refused without opening a device or claiming a file.
    pub fn check(&self, own_files: &[PathBuf]) -> anyhow::Result<()> {
        ensure!(
            self.boots() || (self.api_socket.is_some() && !self.has_devices),
            "there is nothing to boot; give --kernel or --firmware"
        );
        if self.has_devices {
            self.shape()?.check_takes_devices()?;
        }
        self.boot_files()
            .iter()
            .try_for_each(|(flag, path)| open_boot_file(flag, path).map(drop))?;
        check_each_is_given_once(&self.machine.disk_requests()).context("--disk")?;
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
        let opener =
            config.is_only_client().then(|| Opener::start(config.boot_files())).transpose()?;
        let boot_links =
            opener.map(|opener| BootLinks::make(&mut config, &folder.0, opener)).transpose()?;
        let (shape, mut named) = (config.shape()?, NamedFiles::open(&mut config, own_files)?);
        let fatal = its_log::Fatal::default();
        // A caller that takes us for cloud-hypervisor reads that program's log itself.
        let log = (!config.standing_in).then(|| its_log::pipe(fatal.clone())).transpose();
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
        shape.guard_memory(&exports.shared.iommu);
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
        let mut arguments = command_line::arguments(&config, &shape, &offers, &api.upstream.path)?;
        arguments.extend(
            its_landlock.iter().flat_map(|rules| command_line::landlock_flags(&config, rules)),
        );
        if config.boots()
            && (its_landlock.is_some() || command_line::has_flag(&config, "--landlock"))
        {
            arguments.extend(command_line::missing_landlock_rules(&config, &folder.0));
        }
        arguments.extend(command_line::life_flags(&config, &fifo.0));
        if !config.is_fully_steered {
            arguments = command_line::with_lists_joined(arguments);
        }
        holding::start(api.clone()).context("cannot watch the disks' room")?;
        let process = launcher.launch(arguments)?;
        if let Some(socket) = &api_socket {
            socket.serve(api.clone()).context("cannot serve --api-socket")?;
        }
        let (at_power_off, failure) = (config.at_power_off(), Default::default());
        let handle = Arc::new(Handle { process, api, at_power_off, boot_links, fatal, failure });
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
        self.handle.conclude(code?)
    }
}
