//! The disks, consoles and event monitor on cloud-hypervisor's command line. They are opened before
//! the sandbox closes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use ringfence_policies::options;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};

use super::disks::{Disk, PASSED_KEYS, ToServe, check_pmem_is_free};
use super::monitor::{self, Monitor};
use super::pipes::Source;
use super::served_disk::ServedDisk;
use super::vm_files::VmFiles;
use super::{Config, command_line, consoles};
use crate::console::terminal::Pty;
use crate::console::{Attached, Console, ConsoleLog, Outlet, SerialMode};
use crate::line_queue::write_patiently;

/// cloud-hypervisor's serial port loses nothing, and takes input, only on its standard input and
/// output. So those are ours, and we serve `--serial` as the embedded engine does.
struct TakenSerial {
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
    logs: Vec<(&'static str, String, ConsoleLog)>,
    serial: Option<TakenSerial>,
    callers_monitor: Option<File>,
    /// The files that were not there before.
    pub made: Vec<PathBuf>,
    /// cloud-hypervisor's ends of the serial port.
    pub stdio: Option<[File; 2]>,
}

/// What is left of them once cloud-hypervisor's flags are complete.
pub struct HandedOver {
    pub files: VmFiles,
    pub monitor: Monitor,
    pub serial: Option<(Source, Attached)>,
}

/// `may_serve` is false if a client could see that, or if the guest's RAM is out of our reach.
fn open_disks(config: &mut Config, may_serve: bool) -> anyhow::Result<Vec<OpenDisk>> {
    command_line::values_of(config, "--pmem")
        .try_for_each(|it| check_pmem_is_free(&it))
        .context("--pmem")?;
    let open = |text: &mut String| {
        let disk = command_line::to_json(text)?;
        if let Some(ours) = may_serve.then(|| ToServe::open(&disk)).transpose()?.flatten() {
            return Ok(OpenDisk::Ours(ours));
        }
        let theirs = Disk::open(&disk)?;
        if theirs.as_ref().is_some_and(|disk| disk.needs_type) {
            text.push_str(",image_type=raw");
        }
        Ok(OpenDisk::Theirs(theirs))
    };
    config.machine.disk.iter_mut().map(open).collect::<anyhow::Result<_>>().context("--disk")
}

/// The value of `--disk` for one that we serve on this socket.
fn by_socket(text: &str, socket: &Path) -> anyhow::Result<String> {
    let mut parts = options::split(text)?;
    parts.retain(|part| PASSED_KEYS.iter().any(|key| command_line::value_in(part, key).is_some()));
    let server = format!("vhost_user=on,socket=\"{}\"", socket.display());
    Ok([&[&*server], &parts[..]].concat().join(","))
}

impl NamedFiles {
    /// For a VMM that opens them itself. It completes their flags.
    pub fn check_disks_are_free(config: &mut Config) -> anyhow::Result<()> {
        open_disks(config, false).map(drop)
    }

    /// As [`Self::open`], but it claims and changes nothing.
    pub fn check(config: &Config, own_files: &[PathBuf]) -> anyhow::Result<()> {
        for text in &config.machine.disk {
            command_line::to_json(text)
                .map_err(Into::into)
                .and_then(|disk| Disk::check(&disk))
                .context("--disk")?;
        }
        consoles::logs(config)
            .iter()
            .try_for_each(|(flag, path)| ConsoleLog::check(path.as_ref(), own_files).context(*flag))
    }

    pub fn open(config: &mut Config, own_files: &[PathBuf]) -> anyhow::Result<Self> {
        let mut files = Self::default();
        let opened = files.open_each(config, own_files);
        // The files are empty, so no harm is done if they stay.
        opened
            .inspect_err(|_| files.made.iter().for_each(|path| _ = std::fs::remove_file(path)))?;
        Ok(files)
    }

    fn open_each(&mut self, config: &mut Config, own_files: &[PathBuf]) -> anyhow::Result<()> {
        let may_serve = config.is_only_client() && config.shape()?.can_share_memory();
        self.disks = open_disks(config, may_serve)?;
        if let Some(mode) = consoles::take_serial(config)? {
            let outlet = Outlet::open(&mode, own_files)?;
            if let (Outlet::Log(ConsoleLog { is_new: true, .. }), SerialMode::File(path)) =
                (&outlet, mode)
            {
                self.made.push(path);
            }
            let (terminal, (reader, writer)) =
                (Pty::open().context("cannot make a terminal")?, pipe_with(PipeFlags::CLOEXEC)?);
            fcntl_setfl(&reader, OFlags::NONBLOCK)?;
            self.stdio = Some([terminal.theirs, writer.into()]);
            self.serial = Some(TakenSerial { outlet, input: terminal.ours, output: reader.into() });
        }
        for (flag, path) in consoles::logs(config) {
            let log = ConsoleLog::open(path.as_ref(), own_files).context(flag)?;
            self.made.extend(log.is_new.then(|| path.clone().into()));
            self.logs.push((flag, path, log));
        }
        if let Some(text) = command_line::take_flag(config, "--event-monitor") {
            let (file, made) = monitor::open_callers(&text)?;
            self.callers_monitor = Some(file);
            self.made.extend(made);
        }
        Ok(())
    }

    /// Changes the flags to what cloud-hypervisor is to get.
    pub(super) fn hand_over(
        self,
        config: &mut Config,
        folder: &Path,
        console: &Arc<Console>,
    ) -> anyhow::Result<HandedOver> {
        let (mut theirs, mut served) = (Vec::new(), Vec::new());
        for (text, disk) in config.machine.disk.iter_mut().zip(self.disks) {
            match disk {
                OpenDisk::Theirs(disk) => theirs.extend(disk),
                OpenDisk::Ours(ToServe { image, queues, queue_size }) => {
                    let socket = folder.join(format!("disk{}.sock", served.len()));
                    served.push(
                        ServedDisk::start(image, queues, queue_size, &socket).context("--disk")?,
                    );
                    *text = by_socket(text, &socket)?;
                }
            }
        }
        let files = VmFiles::new(folder, theirs, served, console.clone());
        for (flag, path, log) in self.logs {
            let pipe = files.add_log(path.as_ref(), Outlet::Log(log), flag == "--serial")?;
            consoles::replace_log(config, &path, &pipe);
        }
        consoles::pipe_the_rest(config, &files)?;
        let attach = |TakenSerial { outlet, input, output }| {
            console.connect_keyboard(move |keys| write_patiently(&input, keys))?;
            let printing = console.clone();
            let source: Source = (output, Box::new(move |bytes| printing.print(bytes)));
            io::Result::Ok((source, outlet.attach(console)?))
        };
        let serial = self.serial.map(attach).transpose().context("--serial")?;
        Ok(HandedOver { files, monitor: Monitor::new(self.callers_monitor)?, serial })
    }
}
