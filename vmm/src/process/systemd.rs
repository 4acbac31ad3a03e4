//! What a tenant tells systemd, and asks of it.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, ensure};

use super::TenantName;

const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";

pub fn say_ready() -> io::Result<()> {
    say("READY=1")
}

/// Makes another process the unit's main one, so that the unit outlasts this one.
pub fn name_successor(process: u32) -> io::Result<()> {
    say(&format!("MAINPID={process}"))
}

/// Whether this is the main process of a unit, and cannot name another.
pub fn unit_ends_with_us() -> bool {
    let is_main = env::var("SYSTEMD_EXEC_PID").is_ok_and(|it| it == std::process::id().to_string());
    is_main && !hears_us()
}

pub fn hears_us() -> bool {
    env::var_os(NOTIFY_SOCKET).is_some()
}

pub fn is_init() -> bool {
    std::path::Path::new("/run/systemd/system").exists()
}

/// Runs `systemctl`, and returns its output.
pub fn control(words: &[&str]) -> anyhow::Result<String> {
    let mut command = Command::new("systemctl");
    let output =
        command.args(words).stdin(Stdio::null()).output().context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "systemctl says: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// The same for the packaged unit of this tenant.
pub fn control_unit(words: &[&str], tenant: &TenantName) -> anyhow::Result<String> {
    control(&[words, &[&format!("ringfence@{tenant}.service")]].concat())
}

/// Whether that unit is `active`, or `enabled`. In a chroot, systemctl succeeds without an answer.
pub fn unit_is(state: &str, tenant: &TenantName) -> bool {
    control_unit(&[&format!("is-{state}")], tenant).is_ok_and(|answer| answer.starts_with(state))
}

/// Does nothing outside a unit of `Type=notify`.
fn say(message: &str) -> io::Result<()> {
    let Some(path) = env::var_os(NOTIFY_SOCKET) else { return Ok(()) };
    let address = match path.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&path),
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address?).map(drop)
}
