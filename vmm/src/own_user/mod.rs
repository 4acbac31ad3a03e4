//! `--own-user`: root gives a tenant a user that no other has, lets that reach the tenant's devices and
//! files, and becomes it. The files keep their owners: the user only gets an entry in their ACLs.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use rustix::process::geteuid;

use crate::cloud_hypervisor::{Binary, KnownFlags, anothers, shield_from_sigterm};
use crate::control::{self, TenantName};
use crate::host_config::HostConfig;

mod account;
mod acl;
mod grants;
mod memory;
mod needs;
mod trust;

use account::Account;
use grants::Grants;
pub use memory::bound_memory;
pub use needs::{Needs, Use};
pub use trust::check_safe_for_root;

/// A file in a served tenant's folder, and how its line with the VMM's flags starts.
pub const VMM_SETTINGS: &str = "vmm.env";
pub const DEVICES_SETTING: &str = "RINGFENCE_DEVICES=";

/// Returns what it printed.
fn run_tool(command: &mut Command) -> anyhow::Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command
        .env_remove("NOTIFY_SOCKET")
        .output()
        .with_context(|| format!("cannot run {name}; install it"))?;
    ensure!(
        output.status.success(),
        "{name} has failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn account_of(name: &TenantName) -> anyhow::Result<Account> {
    ensure!(geteuid().is_root(), "only root can give a tenant a user of its own");
    Account::of(name).context("cannot give the tenant a user of its own")
}

/// Call it before starting threads, with the tenant's name claimed. The user gets `folder` too.
pub fn enter(name: &TenantName, folder: &Path, needs: &Needs) -> anyhow::Result<()> {
    let account = account_of(name)?;
    let mut grants = Grants::open(name, &account)?;
    grants.take_back_all()?;
    grants.open_way_to(folder)?;
    chown(folder, Some(account.uid), None)
        .with_context(|| format!("cannot give {} away", folder.display()))?;
    grants.give(needs)?;
    drop(grants);
    account.become_it()
}

/// For the VMM of `ringfence serve --own-user`.
pub fn become_vmm(name: &TenantName, flags: &[OsString]) -> anyhow::Result<Infallible> {
    check_safe_for_root(&HostConfig::path())?;
    let (host, account, folder, mut needs) =
        (HostConfig::load()?, account_of(name)?, control::folder_of(name), Needs::default());
    let flags = KnownFlags::of(flags)?;
    needs.add_machine(&flags.machine, &flags.others);
    needs.check(name)?;
    Grants::open(name, &account)?.give(&needs)?;
    account.become_it()?;

    // The tenant can write this file, so root has not read it.
    let settings = std::fs::read_to_string(folder.join(VMM_SETTINGS));
    let settings = settings
        .with_context(|| format!("no `ringfence serve --own-user` is running for {name}"))?;
    let mut flags = anothers::checked_arguments(flags, &folder)?;
    flags.extend(settings.trim_start_matches(DEVICES_SETTING).split_whitespace().map(Into::into));
    let binary = Binary::find(&host)?;
    crate::systemd::say_ready().context("cannot tell systemd that the VMM starts")?;
    shield_from_sigterm(&binary.path);
    bail!("cannot run cloud-hypervisor: {}", Command::new(binary.path).args(flags).exec())
}
