//! The destination's side of `ringfence migrate`: waiting for a guest, and starting a tenant that does.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};

use crate::process::outcome::Ending;
use crate::process::{Socket, TenantName, socket, systemd};
use crate::tenant::snapshot::stream::{Kind, Writer};
use crate::tenant::snapshot::{Caller, Saved};

const TENANTS: &str = "/etc/ringfence/tenants";
const GLANCE: Duration = Duration::from_millis(5);

/// `ringfence migrate` runs this through ssh. It joins its standard streams to a new tenant
#[derive(Args)]
pub struct Receive {
    name: TenantName,
    #[arg(long)]
    own_user: bool,
    /// Start the tenant as the packaged unit
    #[arg(long)]
    unit: bool,
    /// Enable that unit once the guest runs
    #[arg(long)]
    enable: bool,
    #[arg(long)]
    dry_run: bool,
}

fn socket_of(name: &TenantName) -> PathBuf {
    socket::folder().join(format!("{name}.incoming"))
}

fn file_of(name: &TenantName) -> PathBuf {
    Path::new(TENANTS).join(format!("{name}.toml"))
}

fn note_of(name: &TenantName) -> PathBuf {
    socket::folder().join(format!("{name}.awaited"))
}

/// The unit's command line is fixed. So a file of root's tells its next start to wait for a guest, and not to boot one.
pub fn awaited_socket(name: &TenantName) -> Option<PathBuf> {
    let is_roots = fs::symlink_metadata(note_of(name)).ok()?.uid() == 0;
    (is_roots && fs::remove_file(note_of(name)).is_ok()).then(|| socket_of(name))
}

/// Waits for a guest. A caller that only checks gets a process of its own, so that this one can wait on.
/// Call it before starting threads.
#[allow(unsafe_code)]
pub fn take_call(path: &Path, only_once: bool) -> anyhow::Result<Saved> {
    let socket = Socket::bind(path.into())
        .with_context(|| format!("--incoming: cannot listen on {}", path.display()))?;
    loop {
        let caller = Caller::new(socket.listener.accept()?.0)?;
        let saved =
            Saved::receive(&caller, Vec::new()).inspect_err(|error| caller.refuse(error))?;
        if only_once || saved.manifest.moving.as_ref().is_none_or(|it| !it.is_rehearsal) {
            return Ok(saved);
        }
        // SAFETY: the process has one thread, so the child starts with no lock held.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            waitpid(child, None)?;
        } else {
            std::mem::forget(socket);
            return Ok(saved);
        }
    }
}

/// `io::copy` would splice, which holds a pipe's lock while it waits for a socket.
fn carry(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut bytes = vec![0; 256 << 10];
    loop {
        match from.read(&mut bytes)? {
            0 => return Ok(()),
            length => to.write_all(&bytes[..length])?,
        }
    }
}

impl Receive {
    /// Returns when the unit's guest runs.
    fn run_unit(&self) -> anyhow::Result<()> {
        File::create(note_of(&self.name))?;
        let started = systemd::control_unit(&["start"], &self.name);
        // A unit that has not got as far as taking the note must boot as usual next time.
        let _ = fs::remove_file(note_of(&self.name));
        started
            .and_then(|_| {
                self.enable
                    .then(|| systemd::control_unit(&["enable", "--no-reload"], &self.name))
                    .transpose()
            })
            .map(drop)
    }

    /// Returns only when the tenant has ended, which may be long after this process has.
    fn run_tenant(&self) -> anyhow::Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["run", "--once", "--name", &self.name.to_string()])
            .args(self.own_user.then_some("--own-user"));
        if self.unit {
            command.arg("--config").arg(file_of(&self.name));
        }
        command.arg("--incoming").arg(format!("unix:{}", socket_of(&self.name).display()));
        // It has to outlast ssh's session. Until it has the guest, it tells the source what goes wrong.
        command
            .process_group(0)
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        bail!("its tenant has ended with {}", command.status()?)
    }

    fn start(self) -> anyhow::Result<(UnixStream, Option<thread::JoinHandle<anyhow::Result<()>>>)> {
        let (name, is_unit) = (self.name.clone(), self.unit && !self.dry_run);
        ensure!(
            !socket::is_running(&name),
            "a tenant called {name} is running; stop it, or choose another --name"
        );
        let file = file_of(&name);
        ensure!(
            !self.unit || file.exists(),
            "the tenant runs as a unit, which needs {} here too",
            file.display()
        );
        socket::make_folder()?;
        let running = thread::Builder::new()
            .spawn(move || if is_unit { self.run_unit() } else { self.run_tenant() })?;
        while !running.is_finished() {
            match UnixStream::connect(socket_of(&name)) {
                Ok(tenant) => return Ok((tenant, is_unit.then_some(running))),
                Err(_) => thread::sleep(GLANCE),
            }
        }
        running.join().map_err(|_| anyhow!("cannot start the tenant"))??;
        bail!("the unit of {name} is running already")
    }

    pub fn execute(self) -> anyhow::Result<Ending> {
        let [input, output] = [io::stdin().as_fd(), io::stdout().as_fd()]
            .map(|it| it.try_clone_to_owned().map(File::from));
        let (input, output) = (input?, output?);
        let (tenant, unit) = match self.start() {
            Ok(started) => started,
            Err(error) => {
                Writer::new(output).tell(Kind::Refusal, &format!("{error:#}"))?;
                return Ok(Ending::Refused);
            }
        };
        let inward = tenant.try_clone()?;
        thread::Builder::new().spawn(move || {
            // Both ends find out by themselves that the stream has broken.
            let _ = carry(input, &inward);
            inward.shutdown(Shutdown::Write)
        })?;
        let _ = carry(&tenant, output);
        // The source has heard from the tenant itself why it has failed.
        Ok(if unit.is_none_or(|it| it.join().is_ok_and(|it| it.is_ok())) {
            Ending::Done
        } else {
            Ending::Failed
        })
    }
}
