//! A small process that stays outside the tenant's sandbox, and runs a few fixed errands when it is asked.
//! A request carries no arguments, so a tenant that its guest has taken over gains nothing by it.
//!
//! It opens the kernel, initramfs and firmware for a reboot: an update replaces such a file by a rename,
//! and the sandbox reaches only the file that was there at launch. It also starts the programs of an upgrade.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};

use super::boot_files::open_boot_file;
use super::successor::Successor;
use crate::config::BootFile;
use crate::process::descriptors::{self, passes_exec};

const DONE: u8 = 0;
const FAILED: u8 = 1;

/// Returns some text and some descriptors.
pub type Errand<'a> = Box<dyn FnMut() -> anyhow::Result<(String, Vec<OwnedFd>)> + 'a>;

#[derive(PartialEq)]
enum Purpose {
    Open(PathBuf),
    StartSuccessor,
    StartVmm,
}

/// Dropping this ends the process.
pub struct Helper {
    socket: Mutex<UnixStream>,
    purposes: Vec<Purpose>,
}

/// A disk, a pipe or a tap has to go when the tenant closes it. A file that the tenant has inherited
/// stays, because /dev/fd may name it.
fn close_others(kept: &[RawFd]) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let number = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.parse().ok()?, entry.path().is_file()))
    };
    for (fd, is_file) in Vec::<(RawFd, _)>::from_iter(entries.filter_map(number)) {
        if kept.contains(&fd) {
            // SAFETY: it is open, and stays so.
            let _ = fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::CLOEXEC);
        } else if fd > libc::STDERR_FILENO && !(is_file && passes_exec(fd)) {
            // SAFETY: this process never returns to the owners of these descriptors.
            unsafe { libc::close(fd) };
        }
    }
}

/// A request is an errand's index.
fn answer(mut socket: UnixStream, errands: &mut [Errand]) -> Option<()> {
    loop {
        let mut index = [0];
        socket.read_exact(&mut index).ok()?;
        let (outcome, (text, files)) = match errands.get_mut(usize::from(index[0]))?() {
            Ok(answer) => (DONE, answer),
            Err(error) => (FAILED, (format!("{error:#}"), Vec::new())),
        };
        descriptors::send(&socket, &[&[outcome], text.as_bytes()].concat(), &files).ok()?;
    }
}

impl Helper {
    /// Call it before starting threads. It forks. `vmm` starts a new VMM, and needs these descriptors.
    pub fn start(
        files: Vec<BootFile>,
        successor: Option<Successor>,
        vmm: Option<(Errand, Vec<RawFd>)>,
    ) -> anyhow::Result<Self> {
        let open = |(flag, path): BootFile| -> (_, Errand) {
            (
                Purpose::Open(path.clone()),
                Box::new(move || Ok((String::new(), vec![open_boot_file(flag, &path)?.into()]))),
            )
        };
        let (vmm, kept) = vmm.unzip();
        let succeed = successor
            .map(|mut it| (Purpose::StartSuccessor, Box::new(move || it.start()) as Errand));
        let (purposes, mut errands): (_, Vec<_>) = files
            .into_iter()
            .map(open)
            .chain(succeed)
            .chain(vmm.map(|it| (Purpose::StartVmm, it)))
            .unzip();
        let failed = "cannot start the process that opens the kernel for a reboot";
        let (ours, theirs) = UnixStream::pair().context(failed)?;
        // SAFETY: the process has one thread, so the child starts with no lock held.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()).context(failed),
            0 => {
                drop(ours);
                let _ = rustix::thread::set_name(c"helper");
                close_others(&[kept.unwrap_or_default(), vec![theirs.as_raw_fd()]].concat());
                answer(theirs, &mut errands);
                // SAFETY: it ends the process, and runs none of the parent's cleanup.
                unsafe { libc::_exit(0) }
            }
            _ => Ok(Self { socket: ours.into(), purposes }),
        }
    }

    fn ask<const FILES: usize>(
        &self,
        purpose: Purpose,
    ) -> anyhow::Result<(String, [OwnedFd; FILES])> {
        let gone = "the tenant's helper process has gone";
        let index = self
            .purposes
            .iter()
            .position(|it| *it == purpose)
            .context("the tenant was not prepared for that at its launch")?;
        let (mut socket, mut answer, mut files) = (self.socket.lock(), [0; 8192], Vec::new());
        socket.write_all(&[index as u8]).context(gone)?;
        let length = descriptors::receive(&socket, &mut answer, &mut files).context(gone)?;
        let (outcome, text) = answer[..length].split_first().context(gone)?;
        match (*outcome, String::from_utf8_lossy(text).into_owned()) {
            (DONE, text) => Ok((text, files.try_into().map_err(|_| anyhow!(gone))?)),
            (_, reason) => bail!(reason),
        }
    }

    pub fn open(&self, path: &Path) -> anyhow::Result<File> {
        self.ask(Purpose::Open(path.into())).map(|(_, [file])| file.into())
    }

    /// Returns its process id, and a connection to it.
    pub fn start_successor(&self) -> anyhow::Result<(u32, UnixStream)> {
        let (process, [socket]) = self.ask(Purpose::StartSuccessor)?;
        Ok((process.parse()?, socket.into()))
    }

    pub fn can_start_vmm(&self) -> bool {
        self.purposes.contains(&Purpose::StartVmm)
    }

    pub fn start_vmm(&self) -> anyhow::Result<(String, [OwnedFd; 2])> {
        self.ask(Purpose::StartVmm)
    }
}
