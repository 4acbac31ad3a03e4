//! The disks, consoles and event monitor on cloud-hypervisor's command line. They are opened before
//! the sandbox closes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};

use super::consoles;
use super::disks::{Disk, PASSED_KEYS, ToServe, check_pmem_is_free};
use super::monitor::{self, Monitor};
use super::pipes::Source;
use super::serial_port::SerialPort;
use super::served_disk::ServedDisk;
use super::vm_files::VmFiles;
use crate::config::SerialMode;
use crate::config::{DiskSpec, Flag, Shape, TenantSpec, flag};
use crate::process::line_queue::write_patiently;
use crate::tenant::console::terminal::Pty;
use crate::tenant::console::{Console, ConsoleLog, Outlet};

/// cloud-hypervisor's serial port loses nothing, and takes input, only on its standard input and
/// output. So those are ours, and we serve `--serial` as the embedded engine does.
struct TakenSerial {
    mode: SerialMode,
    outlet: Outlet,
    input: File,
    output: File,
}

enum OpenDisk {
    Ours(ToServe),
    /// `None` for one that a vhost-user server has.
    Theirs(Option<Disk>),
}

#[derive(Default)]
pub struct NamedFiles {
    /// One for each `--disk`.
    disks: Vec<OpenDisk>,
    /// Each with its flag and its path.
    logs: Vec<(Flag, String, ConsoleLog)>,
    serial: Option<TakenSerial>,
    callers_monitor: Option<File>,
    /// The files that were not there before.
    pub made: Vec<PathBuf>,
    /// cloud-hypervisor's ends of the serial port.
    pub stdio: Option<[File; 2]>,
}

/// What is left of the files once cloud-hypervisor's flags are complete.
pub struct HandedOver {
    pub files: VmFiles,
    pub monitor: Monitor,
    pub serial: Option<Source>,
}

/// `may_serve` is false if a client could see that, or if the guest's RAM is out of our reach.
fn open_disks(vm: &mut TenantSpec, may_serve: bool) -> anyhow::Result<Vec<OpenDisk>> {
    check_pmem_is_free(vm).context(flag::ENGINE_FLAGS)?;
    let open = |disk: &mut DiskSpec| {
        if let Some(ours) = may_serve.then(|| ToServe::open(disk)).transpose()?.flatten() {
            return Ok(OpenDisk::Ours(ours));
        }
        let theirs = Disk::open(disk)?;
        if theirs.as_ref().is_some_and(|disk| disk.needs_type) {
            *disk = disk.written.clone().with("image_type", "raw").try_into()?;
        }
        Ok(OpenDisk::Theirs(theirs))
    };
    vm.disks.iter_mut().map(open).collect::<anyhow::Result<_>>().context(flag::DISK)
}

impl NamedFiles {
    /// Checks the disks of a VMM that opens them itself, and completes their flags.
    pub fn check_disks_are_free(vm: &mut TenantSpec) -> anyhow::Result<()> {
        open_disks(vm, false).map(drop)
    }

    /// Refuses what [`Self::open`] would, but claims and changes nothing.
    pub fn check(spec: &TenantSpec) -> anyhow::Result<()> {
        spec.disks.iter().try_for_each(Disk::check).context(flag::DISK)?;
        let (logs, own_files) = (consoles::logs(spec), spec.own_files());
        logs.iter()
            .try_for_each(|(flag, it)| ConsoleLog::check(it.as_ref(), &own_files).context(*flag))
    }

    pub fn open(vm: &mut TenantSpec, shape: &Shape, own_files: &[PathBuf]) -> anyhow::Result<Self> {
        let mut files = Self::default();
        let opened = files.open_each(vm, shape, own_files);
        // The files are empty, so no harm is done if they stay.
        opened
            .inspect_err(|_| files.made.iter().for_each(|path| _ = std::fs::remove_file(path)))?;
        Ok(files)
    }

    fn open_each(
        &mut self,
        vm: &mut TenantSpec,
        shape: &Shape,
        own_files: &[PathBuf],
    ) -> anyhow::Result<()> {
        self.disks = open_disks(vm, vm.is_only_client() && shape.can_share_memory())?;
        if let Some(mode) = consoles::take_serial(vm)? {
            let outlet = Outlet::open(&mode, own_files)?;
            if let (Outlet::Log(ConsoleLog { is_new: true, .. }), SerialMode::File(path)) =
                (&outlet, &mode)
            {
                self.made.push(path.clone());
            }
            let (terminal, (reader, writer)) =
                (Pty::open().context("cannot make a terminal")?, pipe_with(PipeFlags::CLOEXEC)?);
            fcntl_setfl(&reader, OFlags::NONBLOCK)?;
            self.stdio = Some([terminal.theirs, writer.into()]);
            self.serial =
                Some(TakenSerial { mode, outlet, input: terminal.ours, output: reader.into() });
        }
        for (flag, path) in consoles::logs(vm) {
            let log = ConsoleLog::open(path.as_ref(), own_files).context(flag)?;
            self.made.extend(log.is_new.then(|| path.clone().into()));
            self.logs.push((flag, path, log));
        }
        if let Some(text) = vm.engine_flags.take("--event-monitor").and_then(|mut it| it.pop()) {
            let (file, made) = monitor::open_callers(&text.to_string_lossy())?;
            self.callers_monitor = Some(file);
            self.made.extend(made);
        }
        Ok(())
    }

    /// Changes the flags to what cloud-hypervisor is to get.
    pub(super) fn hand_over(
        self,
        vm: &mut TenantSpec,
        folder: &Path,
        console: &Arc<Console>,
    ) -> anyhow::Result<HandedOver> {
        let (mut theirs, mut served) = (Vec::new(), Vec::new());
        for (spec, disk) in vm.disks.iter_mut().zip(self.disks) {
            match disk {
                OpenDisk::Theirs(disk) => theirs.extend(disk),
                OpenDisk::Ours(ToServe { image, queues, queue_size }) => {
                    let socket = folder.join(format!("disk{}.sock", served.len()));
                    served.push(
                        ServedDisk::start(image, queues, queue_size, &socket)
                            .context(flag::DISK)?,
                    );
                    let passed = spec.written.clone().only(&PASSED_KEYS).with("vhost_user", "on");
                    *spec = passed.with("socket", &socket.to_string_lossy()).try_into()?;
                }
            }
        }
        let attach = |TakenSerial { mode, outlet, input, output }| {
            console.connect_keyboard(move |keys| write_patiently(&input, keys))?;
            let port = Arc::new(SerialPort::new(console.clone()));
            vm.boots_a_guest().then(|| port.serve(&mode, outlet)).transpose()?;
            let printing = port.clone();
            let source: Source = (output, Box::new(move |bytes| printing.print(bytes)));
            io::Result::Ok((port, source))
        };
        let (port, serial) = self.serial.map(attach).transpose().context(flag::SERIAL)?.unzip();
        let files =
            VmFiles::new(folder, theirs, served, console.clone(), port, !vm.is_standing_in());
        for (flag, path, log) in self.logs {
            let pipe = files.add_log(path.as_ref(), Outlet::Log(log), flag == flag::SERIAL)?;
            consoles::replace_log(vm, flag, &pipe);
        }
        consoles::pipe_the_rest(vm, serial.is_some(), &files)?;
        Ok(HandedOver { files, monitor: Monitor::new(self.callers_monitor)?, serial })
    }
}
