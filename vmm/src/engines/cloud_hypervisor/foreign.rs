//! A cloud-hypervisor that someone else configures, for the devices of `ringfence serve`.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use ringfence_backend::iommu::Iommu;

use super::binary::Binary;
use super::named_files::NamedFiles;
use super::process::shield_from_sigterm;
use super::{Upstream, VMM_SOCKET, command_line, plan};
use crate::config::{Author, EngineFlags, EngineName, HostConfig, KeyValues, Shape, TenantSpec};
use crate::confine::own_user::{self, Needs};
use crate::process::{TenantName, socket, systemd};

pub const UNKNOWN_VMM: &str = "ringfence cannot see all that this VMM has or may be given, and a device or a server of its own may have the guest's RAM pinned; if none does, give `serve` --balloon size=0,unpinned=on";
const OWN_BALLOON: &str = "the VMM's own --balloon would replace pages that a device still uses; give it to `ringfence serve`";
/// A file in a served tenant's folder, and the start of its line with the VMM's flags.
pub const VMM_SETTINGS: &str = "vmm.env";
pub const DEVICES_SETTING: &str = "RINGFENCE_DEVICES=";

fn spec_of(engine_flags: EngineFlags) -> anyhow::Result<TenantSpec> {
    let (engine, author) = (Some(EngineName::CloudHypervisor), Author::Vmm);
    let mut spec = TenantSpec { engine, author, engine_flags, ..TenantSpec::default() };
    spec.adopt_engine_flags().map(|()| spec)
}

/// `ringfence host run-vmm`: becomes the VMM of a `ringfence serve --own-user`, as that tenant's
/// user, after the checks of `ringfence run`.
pub fn become_vmm(name: &TenantName, flags: &[OsString]) -> anyhow::Result<Infallible> {
    own_user::check_safe_for_root(&HostConfig::path())?;
    let (host, spec, folder) =
        (HostConfig::load()?, spec_of(flags.iter().collect())?, socket::folder_of(name));
    ensure!(
        !spec.engine_flags.has("--device"),
        "the VMM's own --device would not be protected; give it to `ringfence serve`"
    );
    ensure!(!spec.engine_flags.has("--balloon"), OWN_BALLOON);
    let needs = Needs::of(&spec);
    needs.check(name)?;
    own_user::join(name, &needs)?;

    // The tenant can write this file, so root has not read it.
    let settings = fs::read_to_string(folder.join(VMM_SETTINGS))
        .with_context(|| format!("no `ringfence serve --own-user` is running for {name}"))?;
    let mut checked = spec.check()?;
    plan::check(&checked, true)?;
    NamedFiles::check_disks_are_free(&mut checked.spec)?;
    // `ringfence serve` presses the power button through this socket.
    let api_socket = checked.spec.api_socket.clone().map_or(folder.join(VMM_SOCKET), Into::into);
    let mut words = command_line::render(&checked.spec, &checked.shape, &[], &api_socket).words();
    words.extend(settings.trim_start_matches(DEVICES_SETTING).split_whitespace().map(Into::into));
    let program = Binary::find(&host)?.path;
    systemd::say_ready().context("cannot tell systemd that the VMM starts")?;
    shield_from_sigterm(&program);
    bail!("cannot run cloud-hypervisor: {}", Command::new(program).args(words).exec())
}

fn is_ours(user_device: &KeyValues, folder: &Path) -> bool {
    user_device.text("socket").is_some_and(|socket| Path::new(socket).starts_with(folder))
}

/// Reads the command line of a process that names a socket in this folder. Another user's could say anything.
fn flags_of_process(process: &Path, folder: &Path) -> Option<EngineFlags> {
    let owner = process.metadata().ok()?.uid();
    (owner == 0 || owner == rustix::process::geteuid().as_raw()).then_some(())?;
    let line = fs::read(process.join("cmdline")).ok()?;
    let words = line.strip_suffix(b"\0")?.split(|byte| *byte == 0);
    let flags =
        EngineFlags::from_iter(words.skip_while(|it| !it.starts_with(b"-")).map(OsStr::from_bytes));
    let names_ours = flags.values("--user-device").any(|device| is_ours(device, folder));
    names_ours.then_some(flags)
}

/// Returns the VMM's machine and whether nobody can add to that, if its process is to be found.
/// A command line that cannot be read is an error, because it could hide a balloon.
fn by_command_line(folder: &Path) -> anyhow::Result<Option<(TenantSpec, bool)>> {
    let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let Some(flags) = processes.find_map(|it| flags_of_process(&it.path(), folder)) else {
        return Ok(None);
    };
    let spec = spec_of(flags)?;
    let is_private =
        |socket: &str| Path::new(socket.trim_start_matches("path=")).starts_with(folder);
    let is_final = spec.api_socket.as_deref().is_none_or(is_private)
        && spec.refuse_unprotected_devices().is_ok();
    Ok(Some((spec, is_final)))
}

/// Call it when a VMM has connected. It fails if that VMM would corrupt its guest's DMA, and lets
/// memory go back only if nothing else can have it pinned.
pub fn inspect(folder: &Path, api: &Upstream, iommu: &Iommu) -> anyhow::Result<()> {
    let by_api = || {
        let spec = spec_of(EngineFlags::default()).ok()?;
        Some((spec.with_vm(&api.info().ok()?["config"], Author::Vmm).ok()?, false))
    };
    let found = by_command_line(folder).context("cannot read the VMM's command line")?;
    let Some((mut spec, is_final)) = found.or_else(by_api) else {
        iommu.doubt_memory(Some(UNKNOWN_VMM));
        return Ok(());
    };
    if spec.engine_flags.values("--user-device").all(|device| is_ours(device, folder)) {
        spec.engine_flags.take("--user-device");
    }
    ensure!(!spec.engine_flags.has("--balloon"), OWN_BALLOON);
    let shape = Shape::of(&spec)?;
    shape.check_takes_devices().context("the VMM is unfit")?;
    shape.guard_memory(iommu);
    if !shape.has_server {
        iommu.doubt_memory((!is_final).then_some(UNKNOWN_VMM));
    }
    Ok(())
}
