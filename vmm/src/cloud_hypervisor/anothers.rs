//! A cloud-hypervisor that someone else configures, for the devices of `ringfence serve`.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};
use ringfence_backend::iommu::Iommu;
use serde_json::Value;

use super::named_files::NamedFiles;
use super::vm_config::{Shape, items};
use super::{Config, KnownFlags, Upstream, api, command_line};

pub const UNKNOWN_VMM: &str = "ringfence cannot see all that this VMM has or may be given, and a device or a server of its own may have the guest's RAM pinned; if none does, give `serve` --balloon size=0,unpinned=on";
const OWN_BALLOON: &str = "the VMM's own --balloon would replace pages that a device still uses; give it to `ringfence serve`";

fn config_of(flags: KnownFlags) -> Config {
    let KnownFlags { machine, api_socket, others, .. } = flags;
    Config { machine, api_socket, passed_on: others, has_devices: true, ..Config::default() }
}

/// The checks of `ringfence run`, for a VMM that we start and then leave alone. Returns its arguments,
/// without the devices. `folder` is its tenant's.
pub fn checked_arguments(flags: KnownFlags, folder: &Path) -> anyhow::Result<Vec<OsString>> {
    ensure!(
        flags.device.is_empty(),
        "the VMM's own --device would not be protected; give it to `ringfence serve`"
    );
    ensure!(flags.machine.balloon.is_none(), OWN_BALLOON);
    let mut config = config_of(flags);
    config.check(&Vec::from_iter(config.machine.files()))?;
    NamedFiles::check_disks_are_free(&mut config)?;
    // `ringfence serve` presses the power button there.
    let api_socket = config.api_socket.clone().map_or(folder.join(api::SOCKET), Into::into);
    command_line::arguments(&config, &config.shape()?, &[], &api_socket)
}

/// The flags of a process that names a socket in this folder. Another user's could say anything.
fn flags_of(process: &Path, folder: &Path) -> Option<KnownFlags> {
    let owner = process.metadata().ok()?.uid();
    (owner == 0 || owner == rustix::process::geteuid().as_raw()).then_some(())?;
    let line = fs::read(process.join("cmdline")).ok()?;
    let words = line.strip_suffix(b"\0")?.split(|byte| *byte == 0);
    let words = words.skip_while(|word| !word.starts_with(b"-")).map(OsStr::from_bytes);
    let flags = KnownFlags::of(&Vec::from_iter(words.map(Into::into))).ok()?;
    let others = Config { passed_on: flags.others.clone(), ..Config::default() };
    let sockets = command_line::passed_values(&others, "--user-device", "socket");
    sockets.iter().any(|socket| Path::new(socket).starts_with(folder)).then_some(flags)
}

/// Its configuration, as far as its command line has it, and whether nobody can add to that.
fn by_command_line(folder: &Path) -> Option<(Value, bool)> {
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let flags = processes.filter_map(|process| flags_of(&process, folder)).next()?;
    let (devices, config) = (flags.device.clone(), config_of(flags));
    let mut vm = command_line::vm_of(&config).ok()?;
    (vm["devices"], vm["balloon"]) = (devices.into(), config.machine.balloon.clone().into());
    let is_private =
        |socket: &str| Path::new(socket.trim_start_matches("path=")).starts_with(folder);
    Some((vm, config.api_socket.as_deref().is_none_or(is_private)))
}

/// Call it when a VMM has connected. It fails if that VMM would corrupt its guest's DMA, and lets
/// memory go back only if nothing else can have it pinned.
pub fn inspect(folder: &Path, api: &Upstream, iommu: &Iommu) -> anyhow::Result<()> {
    let by_api = || Some((api.info().ok()?.get_mut("config")?.take(), false));
    let Some((mut vm, is_final)) = by_command_line(folder).or_else(by_api) else {
        iommu.doubt_memory(Some(UNKNOWN_VMM));
        return Ok(());
    };
    let is_foreign = |device: &&Value| {
        !Path::new(device["socket"].as_str().unwrap_or_default()).starts_with(folder)
    };
    vm["user_devices"] = items(&vm["user_devices"]).iter().filter(is_foreign).cloned().collect();
    ensure!(vm["balloon"].is_null(), OWN_BALLOON);
    let shape = Shape::of(&vm);
    shape.check_takes_devices().context("the VMM is unfit")?;
    shape.guard_memory(iommu);
    if !shape.has_server {
        iommu.doubt_memory((!is_final).then_some(UNKNOWN_VMM));
    }
    Ok(())
}
