//! `--own-user`: root gives a tenant a user that no other has, lets that reach the tenant's devices and
//! files, and becomes it. The files keep their owners: the user only gets an entry in their ACLs.

use std::os::unix::fs::chown;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::process::geteuid;

use crate::config::{DeviceSpec, TenantSpec, flag};
use crate::host::device::Device;
use crate::process::TenantName;

mod account;
mod acl;
mod grants;
mod memory;
mod needs;
mod taps;
mod trust;

use account::Account;
use grants::Grants;
pub use memory::bound_memory;
pub use needs::{Needs, Use};
pub use trust::check_safe_for_root;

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

/// Refuses what root must not do for this tenant. It changes nothing, and reads no file.
pub fn check(spec: &TenantSpec) -> anyhow::Result<()> {
    let name = spec
        .name
        .as_ref()
        .context("--own-user makes a user that stays; give the tenant a --name")?;
    spec.net.iter().try_for_each(|net| taps::name_of(net).map(drop)).context(flag::NET)?;
    Needs::of(spec).check(name)
}

/// Call it before starting threads, with the tenant's name claimed. The user gets `folder` too.
pub fn enter(spec: &TenantSpec, folder: &Path) -> anyhow::Result<()> {
    let (name, needs) = (&spec.tenant_name(), &Needs::of(spec));
    let account = account_of(name)?;
    spec.net.iter().try_for_each(|net| taps::make(net, account.uid)).context(flag::NET)?;
    let mut grants = Grants::open(name, &account)?;
    grants.take_back_all()?;
    grants.open_way_to(folder)?;
    chown(folder, Some(account.uid), None)
        .with_context(|| format!("cannot give {} away", folder.display()))?;
    grants.give(needs)?;
    drop(grants);
    account.become_it()
}

/// Becomes the user that a running tenant has already, and gives that user more files.
pub fn join(name: &TenantName, needs: &Needs) -> anyhow::Result<()> {
    let account = account_of(name)?;
    Grants::open(name, &account)?.give(needs)?;
    account.become_it()
}

/// Lets a running tenant's user open one more device.
pub fn give_device(name: &TenantName, device: &DeviceSpec) -> anyhow::Result<()> {
    Grants::open(name, &account_of(name)?)?.give(&Needs::of_devices(std::slice::from_ref(device)))
}

/// Takes back what a running tenant's user was given for this device alone.
pub fn take_device_back(name: &TenantName, device: &Device) -> anyhow::Result<()> {
    let account = account_of(name)?;
    let grants = Grants::open(name, &account)?;
    device.vfio_files().iter().try_for_each(|file| grants.take_back_shared(file))
}
