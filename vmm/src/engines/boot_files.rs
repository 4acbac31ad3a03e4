//! The kernel, initramfs and firmware as they are at a reboot. An update replaces such a file by a
//! rename, and the sandbox reaches only the file that was there at launch. So a small process stays
//! outside the sandbox, and opens those paths, and no others, when it is asked to.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::config::{BootFile, Flag};

pub fn open_boot_file(flag: Flag, path: &Path) -> anyhow::Result<File> {
    let unreadable = || format!("cannot read {} (check the path)", path.display());
    let open = || {
        // Opening a pipe would wait for its writer.
        let is_file = path.metadata().with_context(unreadable)?.is_file();
        ensure!(is_file, "{} is not a regular file; give one", path.display());
        File::open(path).with_context(unreadable)
    };
    open().context(flag)
}

/// Dropping this ends the helper process.
pub struct Opener {
    socket: Mutex<UnixStream>,
    files: Vec<BootFile>,
}

/// A pipe or a tap has to go when the tenant closes it. A file stays, because /dev/fd may name it.
fn close_all_but_files(kept: RawFd) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let others = entries.filter(|entry| !entry.path().is_file());
    let numbers = Vec::from_iter(others.filter_map(|it| it.file_name().to_str()?.parse().ok()));
    for fd in numbers.into_iter().filter(|fd| *fd != kept) {
        // SAFETY: this process never returns to the owners of these descriptors.
        unsafe { libc::close(fd) };
    }
}

/// A request is a file's index. The answer is its descriptor, or the reason for a failure.
fn answer(mut socket: UnixStream, files: &[BootFile]) -> Option<()> {
    loop {
        let mut index = [0];
        socket.read_exact(&mut index).ok()?;
        let (flag, path) = files.get(usize::from(index[0]))?;
        match open_boot_file(*flag, path) {
            Ok(file) => _ = socket.send_with_fd(&index[..], file.as_raw_fd()).ok()?,
            Err(error) => socket.write_all(format!("{error:#}").as_bytes()).ok()?,
        }
    }
}

impl Opener {
    /// Call it before starting threads, and before opening a disk or a device. It forks.
    pub fn start(files: Vec<BootFile>) -> anyhow::Result<Self> {
        let failed = "cannot start the process that opens the kernel for a reboot";
        let (ours, theirs) = UnixStream::pair().context(failed)?;
        // SAFETY: the process has one thread, so the child starts with no lock held.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()).context(failed),
            0 => {
                drop(ours);
                let _ = rustix::thread::set_name(c"boot-files");
                close_all_but_files(theirs.as_raw_fd());
                answer(theirs, &files);
                // SAFETY: it ends the process, and runs none of the parent's cleanup.
                unsafe { libc::_exit(0) }
            }
            _ => Ok(Self { socket: ours.into(), files }),
        }
    }

    pub fn open(&self, path: &Path) -> anyhow::Result<File> {
        let failed = || format!("cannot have {} opened again", path.display());
        let index = self.files.iter().position(|file| file.1 == path).with_context(failed)?;
        let (mut socket, mut reason) = (self.socket.lock(), [0; 8192]);
        socket.write_all(&[index as u8]).with_context(failed)?;
        match socket.recv_with_fd(&mut reason).with_context(failed)? {
            (_, Some(file)) => Ok(file),
            (0, None) => Err(anyhow!(failed())),
            (length, None) => Err(anyhow!("{}", String::from_utf8_lossy(&reason[..length]))),
        }
    }
}
