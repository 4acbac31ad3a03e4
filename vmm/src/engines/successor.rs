//! Starting the ringfence that is installed now, to take a tenant over. The tenant's helper does that,
//! so the successor has the tenant's user, cgroup, limits, environment and standard streams.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::Context;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

use crate::config::{TenantSpec, flag};
use crate::process::descriptors;

const VARIABLE: &str = "RINGFENCE_PREDECESSOR";

/// What the successor finds in its environment. Every later release has to read it.
#[derive(Deserialize, Serialize)]
pub struct Predecessor {
    socket: RawFd,
    /// The tenant file that its launch has recorded, and the file that it was launched from.
    pub launched: String,
    pub file: Option<PathBuf>,
}

impl Predecessor {
    /// Returns it with the connection to it.
    pub fn find() -> anyhow::Result<(Self, UnixStream)> {
        let text =
            std::env::var(VARIABLE).context("only `ringfence upgrade` can give --succeed")?;
        let predecessor: Self = serde_json::from_str(&text)?;
        descriptors::adopt(predecessor.socket).map(|socket| (predecessor, socket.into()))
    }
}

pub struct Successor {
    program: PathBuf,
    /// The flags that no tenant file can have.
    words: Vec<String>,
    predecessor: Predecessor,
    /// Those that have only checked, or have failed.
    earlier: Vec<Child>,
}

impl Successor {
    pub fn of(spec: &TenantSpec, launched: String) -> std::io::Result<Self> {
        let level = log::max_level();
        let switches = [
            (flag::OWN_USER.0, spec.own_user),
            (flag::RESTARTABLE.0, spec.restartable),
            (flag::NO_SANDBOX.0, spec.no_sandbox),
            ("-v", level >= log::Level::Info),
            ("-v", level >= log::Level::Debug),
        ];
        let switches = switches.into_iter().filter(|it| it.1).map(|it| it.0.to_owned());
        let console = spec.console.iter().map(|mode| format!("{}={mode}", flag::CONSOLE));
        let words = [format!("{}={}", flag::NAME, spec.tenant_name())]
            .into_iter()
            .chain(switches)
            .chain(console)
            .collect();
        let predecessor = Predecessor { socket: 0, launched, file: spec.file.clone() };
        Ok(Self { program: std::env::current_exe()?, words, predecessor, earlier: Vec::new() })
    }

    /// The helper's errand.
    pub fn start(&mut self) -> anyhow::Result<(String, Vec<OwnedFd>)> {
        self.earlier.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        let (ours, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        self.predecessor.socket = theirs.as_raw_fd();
        let mut command = Command::new(&self.program);
        command.arg0("ringfence").args(["run", "--succeed"]).args(&self.words);
        let child = command.env(VARIABLE, serde_json::to_string(&self.predecessor)?).spawn();
        let child = child.with_context(|| format!("cannot run {}", self.program.display()))?;
        let process = child.id().to_string();
        self.earlier.push(child);
        Ok((process, vec![ours.into()]))
    }
}
