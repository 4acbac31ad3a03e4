//! cloud-hypervisor's process, and the ties that end each of us when the other ends.
//!
//! cloud-hypervisor holds the devices' descriptors, so their DMA would outlive us. It therefore inherits one
//! end of a pipe, set to send it SIGKILL when our end closes. Unlike a parent's death signal,
//! that works whichever of us is the parent.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, geteuid, getpid, pidfd_open, pidfd_send_signal, setsid,
    wait, waitpid,
};

use super::consoles;
use crate::config::TenantSpec;
use crate::confine::sandbox::keep_ignoring;
use crate::process::descriptors::passes_exec;
use crate::process::signals;

/// The libc crate lacks this constant.
const F_SETSIG: libc::c_int = 10;

/// A copy of this process waits for its arguments, and then becomes cloud-hypervisor. It is made
/// early, so that it is outside our sandbox.
pub struct Launcher {
    /// The descriptors that were open when we started.
    inherited: Vec<RawFd>,
    /// The pipe to the copy, until the launch.
    arguments: Option<File>,
    /// The copy, unless it is our parent.
    child: Option<Pid>,
}

pub struct Process {
    pidfd: OwnedFd,
    /// `None` if cloud-hypervisor is our parent.
    child: Option<Pid>,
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

pub fn relies_on_file_capabilities(program: &Path) -> bool {
    !geteuid().is_root()
        && rustix::fs::getxattr(program, "security.capability", &mut [0u8; 64]).is_ok()
}

/// cloud-hypervisor would cut its guest off at a SIGTERM, which systemd sends to every process of a
/// host that shuts down. Call it in the process that is about to become that program.
pub fn shield_from_sigterm(program: &Path) {
    // The filter would cost it those capabilities.
    if relies_on_file_capabilities(program) {
        return;
    }
    // SAFETY: to ignore a signal installs no handler.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    if let Err(error) = keep_ignoring(libc::SIGTERM) {
        log::warn!("a SIGTERM to cloud-hypervisor will cut its guest off: {error:#}");
    }
}

/// cloud-hypervisor would cut its guest off at a signal to our process group, such as Ctrl-C.
pub fn leave_signals_to_parent(needs_our_session: bool) -> io::Result<()> {
    // SAFETY: to ignore a signal installs no handler.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    if !needs_our_session {
        setsid()?;
    }
    Ok(())
}

impl Launcher {
    /// A fleet engine looks for vCPU threads under the process id that it started. So when we
    /// stand in, that process becomes cloud-hypervisor, and this returns in a child of it.
    /// Call it before starting threads. If nothing is launched, the files in `made` are removed,
    /// which our sandbox would not allow. `stdio` takes the place of its standard input and output,
    /// and `errors` that of its standard error.
    pub fn new(
        program: &Path,
        spec: &TenantSpec,
        made: &[PathBuf],
        stdio: Option<[File; 2]>,
        errors: Option<File>,
    ) -> anyhow::Result<(Self, Process)> {
        let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
        let mut inherited: Vec<_> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        inherited.retain(|fd| *fd > 2 && passes_exec(*fd));
        let (their_end, lifeline) = pipe_with(PipeFlags::CLOEXEC)?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let parent = pidfd_open(getpid(), PidfdFlags::empty())?;
        // SAFETY: the process has one thread, so the child starts with no lock held.
        let forked = unsafe { libc::fork() };
        ensure!(forked >= 0, "cannot fork: {}", io::Error::last_os_error());
        let child = Pid::from_raw(forked);
        if child.is_some() == spec.is_standing_in() {
            drop((writer, lifeline));
            if !spec.is_standing_in() {
                leave_signals_to_parent(stdio.is_none() && consoles::needs_our_session(spec))?;
                shield_from_sigterm(program);
            }
            let mut command = Command::new(program);
            if let Some([input, output]) = stdio {
                command.stdin(input).stdout(output);
            }
            errors.map(|errors| command.stderr(errors));
            return Err(become_it(command, reader.into(), their_end, made));
        }
        if spec.is_standing_in() {
            // Kata kills its whole process group. We end with cloud-hypervisor anyway, and clean up first.
            setsid()?;
        }
        let pidfd = child.map_or(Ok(parent), |child| pidfd_open(child, PidfdFlags::empty()))?;
        let process = Process { pidfd, child, asked_to_stop: false.into(), _lifeline: lifeline };
        Ok((Self { inherited, arguments: Some(writer.into()), child }, process))
    }

    pub fn launch(&mut self, arguments: Vec<OsString>) -> anyhow::Result<()> {
        log::info!("starting cloud-hypervisor with {arguments:?}");
        let text = serde_json::to_vec(&arguments)?;
        self.arguments.take().map_or(Ok(()), |mut pipe| pipe.write_all(&text))?;
        // These descriptors are cloud-hypervisor's now: a tap must go when it closes it.
        for fd in self.inherited.drain(..).filter(|fd| passes_exec(*fd)) {
            // SAFETY: it was inherited and not adopted, so nothing here owns it.
            unsafe { libc::close(fd) };
        }
        Ok(())
    }
}

impl Drop for Launcher {
    /// After a refusal, the copy has removed what it has to before we end.
    fn drop(&mut self) {
        if self.arguments.take().is_some() && self.child.is_some() {
            let _ = waitpid(self.child, WaitOptions::empty());
        }
    }
}

/// Returns only if that fails.
fn become_it(
    mut command: Command,
    arguments: File,
    lifeline: OwnedFd,
    made: &[PathBuf],
) -> anyhow::Error {
    let Ok(arguments) = serde_json::from_reader::<_, Vec<OsString>>(BufReader::new(arguments))
    else {
        made.iter().for_each(|path| _ = std::fs::remove_file(path));
        // The other process says why. Let it finish, so that nothing is left behind.
        let _ = wait(WaitOptions::empty());
        return anyhow!(crate::process::outcome::ReportedElsewhere);
    };
    exec(command.args(arguments), &lifeline)
}

/// Returns only if that fails.
pub fn exec(command: &mut Command, lifeline: &OwnedFd) -> anyhow::Error {
    // SAFETY: the default installs no handler. A shell's background job would ignore it.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    signals::release();
    // glibc opens a file the first time that it shrinks a thread's heap, as it does after a migration, and
    // cloud-hypervisor's seccomp filter ends it for that. No such heap grows to this size.
    command.env("MALLOC_TRIM_THRESHOLD_", (128 << 20).to_string());
    let error = hang_on(lifeline).err().unwrap_or_else(|| command.exec());
    anyhow!("cannot run cloud-hypervisor: {error}")
}

impl Process {
    /// A child that the helper has started for us.
    pub fn of_child(child: Pid, pidfd: OwnedFd, lifeline: OwnedFd) -> Self {
        Self { pidfd, child: Some(child), asked_to_stop: false.into(), _lifeline: lifeline }
    }

    /// Leaves it no time to remove files, which another cloud-hypervisor may have by now.
    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn stop(&self) {
        self.asked_to_stop.store(true, Ordering::Relaxed);
        // The signal fails only if the process has ended.
        let _ = pidfd_send_signal(&self.pidfd, Signal::INT);
    }

    pub fn is_our_child(&self) -> bool {
        self.child.is_some()
    }

    pub fn was_asked_to_stop(&self) -> bool {
        self.asked_to_stop.load(Ordering::Relaxed)
    }

    /// Returns when the process has ended, or has been told to because of this condition.
    pub fn stop_when(&self, holds: impl Fn() -> bool) -> io::Result<()> {
        let glance = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        let mut itself = [PollFd::new(&self.pidfd, PollFlags::IN)];
        while retry_on_intr(|| poll(&mut itself, Some(&glance)))? == 0 {
            if holds() {
                log::warn!("the caller has given this VM up, so it ends");
                self.stop();
                break;
            }
        }
        Ok(())
    }

    pub fn wait(&self) -> anyhow::Result<u8> {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], None))?;
        let Some(child) = self.child else { return Ok(0) };
        let (_, status) =
            waitpid(Some(child), WaitOptions::empty())?.context("it has not ended")?;
        let status = ExitStatus::from_raw(status.as_raw());
        match (status.code(), status.signal()) {
            (Some(code), _) => Ok(code as u8),
            // cloud-hypervisor had no handler yet.
            (_, Some(libc::SIGINT)) if self.was_asked_to_stop() => Ok(0),
            _ => bail!("cloud-hypervisor was ended by {status}"),
        }
    }
}
