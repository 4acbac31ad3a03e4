//! cloud-hypervisor's process, and the ties that end each of us when the other ends.
//!
//! It holds the devices' descriptors, so their DMA would outlive us. It therefore inherits one
//! end of a pipe, set to send it SIGKILL when our end closes. Unlike a parent's death signal,
//! that works whichever of us is the parent.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use super::Binary;

/// Not in the libc crate.
const F_SETSIG: libc::c_int = 10;

pub struct Launcher {
    lifeline: OwnedFd,
    /// The descriptors that were open when we started.
    inherited: Vec<RawFd>,
    way: Way,
}

enum Way {
    Spawn(Command),
    /// Our parent waits for its arguments, and then becomes cloud-hypervisor.
    Parent {
        arguments: File,
        pidfd: OwnedFd,
    },
}

pub struct Process {
    pidfd: OwnedFd,
    child: Mutex<Option<Child>>,
    asked_to_stop: AtomicBool,
    _lifeline: OwnedFd,
}

/// Makes the calling process die when the pipe's other end closes.
fn hang_on(lifeline: &OwnedFd) -> io::Result<()> {
    let owner = getpid().as_raw_nonzero().get();
    let settings = [
        (libc::F_SETOWN, owner),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
        (libc::F_SETFD, 0),
    ];
    for (command, value) in settings {
        // SAFETY: the descriptor is open, and each of these commands takes an integer.
        if unsafe { libc::fcntl(lifeline.as_raw_fd(), command, value) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    match rustix::io::read(lifeline, &mut [0]) {
        // The other end closed too early to send the signal.
        Ok(0) => Err(io::ErrorKind::BrokenPipe.into()),
        _ => Ok(()),
    }
}

/// Whether it is open and stays so in a new program. Nothing that we open or adopt does.
pub fn passes_exec(fd: RawFd) -> bool {
    // SAFETY: F_GETFD only reads the descriptor's flags, and fails if it is not open.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == 0 }
}

impl Launcher {
    /// A fleet engine looks for vCPU threads under the process id that it started. So when we
    /// stand in, that process becomes cloud-hypervisor, and this returns in a child of it.
    /// Call it before starting threads.
    pub fn new(binary: Binary, standing_in: bool) -> anyhow::Result<Self> {
        let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
        let mut inherited: Vec<_> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        inherited.retain(|fd| *fd > 2 && passes_exec(*fd));
        let (their_end, lifeline) = pipe_with(PipeFlags::CLOEXEC)?;
        let mut command = Command::new(binary.0);
        // SAFETY: the closure makes only system calls, which are safe after a fork.
        unsafe { command.pre_exec(move || hang_on(&their_end)) };
        if !standing_in {
            return Ok(Self { lifeline, inherited, way: Way::Spawn(command) });
        }

        let pidfd = pidfd_open(getpid(), PidfdFlags::empty())?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // SAFETY: the process has one thread, so the child starts with no lock held.
        match unsafe { libc::fork() } {
            0 => Ok(Self {
                lifeline,
                inherited,
                way: Way::Parent { arguments: writer.into(), pidfd },
            }),
            1.. => {
                drop((writer, lifeline));
                let mut message = Vec::new();
                File::from(reader).read_to_end(&mut message)?;
                let Ok(arguments) = serde_json::from_slice::<Vec<OsString>>(&message) else {
                    // The child says why. Let it finish, so that nothing is left behind.
                    let _ = rustix::process::wait(rustix::process::WaitOptions::empty());
                    std::process::exit(1);
                };
                Err(command.args(arguments).exec()).context("cannot run cloud-hypervisor")
            }
            _ => Err(io::Error::last_os_error()).context("cannot fork"),
        }
    }

    pub fn launch(self, arguments: Vec<OsString>) -> anyhow::Result<Process> {
        log::info!("starting cloud-hypervisor with {arguments:?}");
        let (pidfd, child) = match self.way {
            Way::Spawn(mut command) => {
                let child =
                    command.args(arguments).spawn().context("cannot run cloud-hypervisor")?;
                (pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?, Some(child))
            }
            Way::Parent { arguments: mut pipe, pidfd } => {
                pipe.write_all(&serde_json::to_vec(&arguments)?)?;
                (pidfd, None)
            }
        };
        // They are cloud-hypervisor's now: a tap must go when it closes it.
        for fd in self.inherited.into_iter().filter(|fd| passes_exec(*fd)) {
            // SAFETY: it was inherited and not adopted, so nothing here owns it.
            unsafe { libc::close(fd) };
        }
        let (child, asked_to_stop) = (Mutex::new(child), false.into());
        Ok(Process { pidfd, child, asked_to_stop, _lifeline: self.lifeline })
    }
}

impl Process {
    pub fn stop(&self) {
        self.asked_to_stop.store(true, Ordering::Relaxed);
        // It fails only if the process has ended.
        let _ = pidfd_send_signal(&self.pidfd, Signal::TERM);
    }

    pub fn wait(&self) -> anyhow::Result<u8> {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], None))?;
        let Some(mut child) = self.child.lock().take() else { return Ok(0) };
        let status = child.wait()?;
        match (status.code(), status.signal()) {
            (Some(code), _) => Ok(code as u8),
            // It had no handler yet.
            (_, Some(libc::SIGTERM)) if self.asked_to_stop.load(Ordering::Relaxed) => Ok(0),
            _ => bail!("cloud-hypervisor was ended by {status}"),
        }
    }
}
