//! Finds the real cloud-hypervisor.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};

use super::before_v53::BeforeV53;
use crate::config::{EngineFlags, HostConfig};
use crate::engines::vfio_user::Placement;
use crate::process::environment;

const VARIABLE: &str = "CLOUD_HYPERVISOR";
/// The oldest that the lab's tests have run against.
const OLDEST: u32 = 51;
/// Set while a candidate is asked for its version, so that a copy of ringfence does not ask again.
const ASKING: &str = "RINGFENCE_ASKS_VERSION";
const FIX: &str = "set CLOUD_HYPERVISOR, or cloud_hypervisor in /etc/ringfence/host.toml";

pub struct Binary {
    pub path: PathBuf,
    /// As the program says it, such as `53.0`.
    pub release: String,
    pub version: &'static dyn Version,
}

/// Where releases of cloud-hypervisor differ. The default methods are right from v53 on.
pub trait Version: Send + Sync {
    /// Whether it has `--no-shutdown`.
    fn can_outlast_a_power_off(&self) -> bool {
        true
    }
    /// `socket` is cloud-hypervisor's API socket.
    fn placement(&self, _socket: &Path) -> Box<dyn Placement> {
        Box::new(Current)
    }
    fn adapt(&self, arguments: EngineFlags) -> EngineFlags {
        arguments
    }
}

struct Current;

impl Version for Current {}

impl Placement for Current {
    fn takes_kicker(&self) -> bool {
        true
    }
}

/// The file is ringfence itself if that was installed under that name.
fn is_another_program(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    path.is_file() && identity(path) != identity("/proc/self/exe".as_ref())
}

/// The numbers in `cloud-hypervisor v53.0`.
fn release_in(output: &str) -> Option<&str> {
    Some(output.split_whitespace().nth(1)?.trim_start_matches('v'))
}

fn major_version(output: &str) -> Option<u32> {
    release_in(output)?.split('.').next()?.parse().ok()
}

impl Binary {
    pub fn find(host: &HostConfig) -> anyhow::Result<Self> {
        ensure!(env::var_os(ASKING).is_none(), "this is ringfence, not cloud-hypervisor");
        let named = environment::path(VARIABLE);
        let path = named.or(host.cloud_hypervisor.clone()).or_else(|| {
            let folders = env::var_os("PATH")?;
            let paths = env::split_paths(&folders).map(|folder| folder.join("cloud-hypervisor"));
            paths.into_iter().find(|path| is_another_program(path))
        });
        let path =
            path.with_context(|| format!("cloud-hypervisor is not in PATH; install it, or {FIX}"))?;

        let name = path.display();
        let mut ask = Command::new(&path);
        // With a second pipe to read, `output` panics if a call fails.
        ask.arg("--version").env(ASKING, "1").stdin(Stdio::null()).stderr(Stdio::null());
        let answer = match ask.output() {
            Ok(answer) => String::from_utf8_lossy(&answer.stdout).into_owned(),
            Err(error) => bail!("cannot run {name}: {error}; {FIX}"),
        };
        let release = release_in(&answer).unwrap_or_default().into();
        match major_version(&answer) {
            Some(53..) => Ok(Self { path, release, version: &Current }),
            Some(OLDEST..) => Ok(Self { path, release, version: &BeforeV53 }),
            Some(old) => bail!("{name} is v{old}, which is too old; install v{OLDEST} or later"),
            None => bail!("{name} is not cloud-hypervisor; {FIX}"),
        }
    }

    /// Fleet engines ask for the version, and read cloud-hypervisor's own answer.
    pub fn become_it_if_only_asked(&self, flags: &EngineFlags) -> anyhow::Result<()> {
        match flags.names().find(|name| ["--version", "-V", "--help", "-h"].contains(name)) {
            Some(question) => {
                crate::process::signals::release();
                Err(Command::new(&self.path).arg(question).exec().into())
            }
            None => Ok(()),
        }
    }
}

#[test]
fn versions_are_read_from_releases_and_from_builds() {
    assert_eq!(major_version("cloud-hypervisor v53.0-dirty\nMigration"), Some(53));
    assert_eq!(major_version("cloud-hypervisor 41.0.0"), Some(41));
    assert_eq!(major_version("true (GNU coreutils) 9.1"), None);
}
