//! Starting the cloud-hypervisor that is installed now, beside the one that runs the guest.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::process::{self, Process};
use super::{Upstream, VMM_SOCKET, consoles};
use crate::config::{EngineFlags, TenantSpec};
use crate::confine::own_user::{Needs, Use};
use crate::confine::sandbox::Files;
use crate::engines::helper::{Errand, Helper};
use crate::tenant::power::comes_true;

const START_PATIENCE: Duration = Duration::from_secs(30);
/// The first release that can take a VM with vfio-user devices.
const OLDEST: u32 = 53;

/// All that the helper needs to start one as the first was started.
pub struct Recipe<'a> {
    pub program: &'a Path,
    pub spec: &'a TenantSpec,
    /// Those that are not about the VM.
    pub flags: EngineFlags,
    pub folder: &'a Path,
    pub stdio: Option<&'a [File; 2]>,
    pub errors: Option<&'a File>,
    pub inherited: Vec<RawFd>,
}

impl<'a> Recipe<'a> {
    /// Returns it with the descriptors that it needs.
    pub fn into_errand(self) -> (Errand<'a>, Vec<RawFd>) {
        let streams = self.stdio.into_iter().flatten().chain(self.errors).map(AsRawFd::as_raw_fd);
        let (kept, mut count) = (streams.chain(self.inherited.clone()).collect(), 0);
        let start = move || {
            count += 1;
            self.start(&self.folder.join(format!("{count}.{VMM_SOCKET}")))
        };
        (Box::new(start), kept)
    }

    /// The tenant gives this program its VM, and with that its own Landlock. So it gets no more files
    /// than the tenant's flags name, whatever the tenant may have become.
    fn confine(&self) -> anyhow::Result<()> {
        let mut files = Files::default();
        [self.program, "/usr".as_ref(), "/lib".as_ref(), "/lib64".as_ref()]
            .into_iter()
            .for_each(|it| files.run(it));
        ["/etc/ld.so.cache", "/sys", "/proc", "/dev/urandom"]
            .into_iter()
            .for_each(|it| files.read(it));
        ["/dev/null", "/dev/tty", "/dev/pts"].into_iter().for_each(|it| files.read_and_write(it));
        files.own(self.folder);
        for (path, need) in Needs::of(&TenantSpec { devices: Vec::new(), ..self.spec.clone() }).0 {
            match need {
                Use::Nothing => {}
                Use::Read => files.read(path),
                _ => files.read_and_write(path),
            }
        }
        self.inherited.iter().for_each(|fd| files.read(format!("/proc/self/fd/{fd}")));
        self.spec
            .engine_flags
            .values("--rng")
            .filter_map(|it| it.text("src"))
            .for_each(|it| files.read(it));
        self.spec.vsock_socket().into_iter().for_each(|path| files.listen(path));
        files.restrict()
    }

    /// Returns only if that fails.
    #[allow(unsafe_code)]
    fn become_it(&self, socket: &Path, lifeline: &OwnedFd) -> anyhow::Result<()> {
        let (mut command, mut flags) = (Command::new(self.program), self.flags.clone());
        flags.take("--api-socket");
        flags.push_text("--api-socket", socket);
        if let Some([input, output]) = self.stdio {
            command.stdin(input.try_clone()?).stdout(output.try_clone()?);
        }
        self.errors.map(File::try_clone).transpose()?.map(|errors| command.stderr(errors));
        for fd in &self.inherited {
            // SAFETY: the helper has kept it open.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(*fd) }, FdFlags::empty())?;
        }
        process::leave_signals_to_parent(
            self.stdio.is_none() && consoles::needs_our_session(self.spec),
        )?;
        process::shield_from_sigterm(self.program);
        (!self.spec.no_sandbox).then(|| self.confine()).transpose()?;
        Err(process::exec(command.args(flags.words()), lifeline))
    }

    #[allow(unsafe_code)]
    fn start(&self, socket: &Path) -> anyhow::Result<(String, Vec<OwnedFd>)> {
        let (their_end, lifeline) = pipe_with(PipeFlags::CLOEXEC)?;
        // SAFETY: this is a fork of a process with one thread, except that the child is the tenant's,
        // which has to learn its exit code.
        let forked = unsafe {
            libc::syscall(libc::SYS_clone, libc::CLONE_PARENT | libc::SIGCHLD, 0, 0, 0, 0)
        };
        ensure!(forked >= 0, "cannot fork: {}", io::Error::last_os_error());
        let Some(child) = Pid::from_raw(forked as i32) else {
            drop(lifeline);
            self.become_it(socket, &their_end).unwrap_or_else(|error| log::error!("{error:#}"));
            // SAFETY: it ends the process, and runs none of the tenant's cleanup.
            unsafe { libc::_exit(1) }
        };
        let answer = serde_json::to_string(&(forked, socket))?;
        Ok((answer, vec![pidfd_open(child, PidfdFlags::empty())?, lifeline]))
    }
}

/// A cloud-hypervisor without a VM. It is killed when this is dropped, unless its process was taken.
pub struct NewVmm {
    pub process: Option<Process>,
    pub upstream: Upstream,
    pub release: String,
}

impl NewVmm {
    pub fn start(helper: &Helper) -> anyhow::Result<Self> {
        let (answer, [pidfd, lifeline]) = helper.start_vmm()?;
        let (child, socket): (i32, PathBuf) = serde_json::from_str(&answer)?;
        let process = Some(Process::of_child(
            Pid::from_raw(child).context("it has no process")?,
            pidfd,
            lifeline,
        ));
        let mut new =
            Self { process, upstream: Upstream::of_another(socket), release: String::new() };
        let ping = || new.upstream.briefly().ask("vmm.ping").ok();
        comes_true(START_PATIENCE, || {
            new.process.iter().all(Process::has_ended) || ping().is_some()
        });
        let answer =
            ping().context("the new cloud-hypervisor does not start; the tenant's log says why")?;
        new.release =
            answer["build_version"].as_str().unwrap_or_default().trim_start_matches('v').into();
        let major =
            answer["version"].as_str().and_then(|it| it.split('.').next()?.parse::<u32>().ok());
        ensure!(major >= Some(OLDEST), "the installed cloud-hypervisor is older than v{OLDEST}");
        Ok(new)
    }
}

impl Drop for NewVmm {
    fn drop(&mut self) {
        if let Some(process) = self.process.take() {
            process.kill();
            let _ = process.wait();
        }
        // The folder goes in the end, with whatever is left in it.
        let _ = std::fs::remove_file(&self.upstream.path);
        let _ = std::fs::remove_file(format!("{}.lock", self.upstream.path.display()));
    }
}
