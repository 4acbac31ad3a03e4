//! Fits the configuration of a saved VM to the tenant that is to run it, and refuses one that would
//! reach more than that tenant has named.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::consoles;
use super::migration::Layout;
use crate::config::vm_json::items;
use crate::config::{EngineFlags, KeyValues, Pinning, TenantSpec};
use crate::engines::vfio_user::{IOMMU_ID, Offer};
use crate::tenant::snapshot::Saved;

/// The flags that are about the program, and not about its VM.
const PROGRAMS_FLAGS: [&str; 7] = [
    "--api-socket",
    "--event-monitor",
    "--no-shutdown",
    "--seccomp",
    "--log-file",
    "--log-format",
    "-v",
];
/// The lists of a configuration that ringfence would not have saved.
const FOREIGN: [&str; 5] = ["devices", "vdpa", "fs", "pmem", "ivshmem"];
/// The keys under which a configuration names a file or an interface.
const FILE_KEYS: [&str; 10] = [
    "path",
    "file",
    "socket",
    "vhost_socket",
    "src",
    "kernel",
    "initramfs",
    "firmware",
    "igvm",
    "tap",
];
/// cloud-hypervisor also reads a structure from a list, so a text in any other list can be a path.
const LISTS_OF_TEXTS: [&str; 2] = ["oem_strings", "memory_zones"];
const DEFAULT_RNG: &str = "/dev/urandom";

pub fn without_vm(mut arguments: EngineFlags) -> EngineFlags {
    let names = Vec::from_iter(
        arguments.names().filter(|it| !PROGRAMS_FLAGS.contains(it)).map(String::from),
    );
    names.iter().for_each(|name| _ = arguments.take(name));
    arguments
}

pub fn move_paths(value: &mut Value, from: &str, to: &Path) {
    match value {
        Value::String(text) => Path::new(&text.clone())
            .strip_prefix(from)
            .into_iter()
            .for_each(|rest| *text = to.join(rest).to_string_lossy().into()),
        Value::Array(items) => items.iter_mut().for_each(|it| move_paths(it, from, to)),
        Value::Object(fields) => fields.values_mut().for_each(|it| move_paths(it, from, to)),
        _ => {}
    }
}

/// Leads a console of the saved VM to where this launch has it. One that the guest lacks stays off.
fn lead_console(config: &mut Value, mode: Option<KeyValues>) {
    let mode = mode.unwrap_or(KeyValues::word("tty"));
    let names = [("tty", "Tty"), ("file", "File"), ("pty", "Pty"), ("socket", "Socket")];
    if config["mode"].as_str().is_some_and(|it| it != "Off") {
        config["mode"] =
            names.into_iter().find(|(key, _)| mode.has(key)).map_or("Null", |it| it.1).into();
        (config["file"], config["socket"]) = (mode.text("file").into(), mode.text("socket").into());
    }
}

/// What belongs to the host comes from this launch, and not from the saved one.
fn adapt_to_launch(config: &mut Value, vm: &TenantSpec, flags: &EngineFlags, pinning: &Pinning) {
    let rule = |it: &KeyValues| json!({ "path": it.text("path"), "access": it.text("access") });
    config["landlock_enable"] = flags.has("--landlock").into();
    config["landlock_rules"] = flags.values("--landlock-rules").map(rule).collect();
    let pins = pinning.iter().map(|(vcpu, cpus)| json!({ "vcpu": vcpu, "host_cpus": cpus }));
    let pins = Some(Vec::from_iter(pins)).filter(|it| !it.is_empty());
    let vsock = vm.vsock_socket();
    for (place, value) in [("/cpus/affinity", json!(pins)), ("/vsock/socket", json!(vsock))] {
        config.pointer_mut(place).into_iter().for_each(|it| *it = value.clone());
    }
    lead_console(&mut config["serial"], vm.serial.clone());
    lead_console(&mut config["console"], consoles::virtio_console(vm));
}

/// cloud-hypervisor's Landlock allows whatever the configuration names.
fn find_foreign_file<'a>(
    key: &str,
    value: &'a Value,
    is_ours: &impl Fn(&str, &str) -> bool,
) -> Option<&'a str> {
    match value {
        Value::String(path) => {
            Some(&**path).filter(|path| FILE_KEYS.contains(&key) && !is_ours(key, path))
        }
        Value::Array(_) if LISTS_OF_TEXTS.contains(&key) => None,
        Value::Array(items) => {
            items.iter().find_map(|it| it.as_str().or_else(|| find_foreign_file("", it, is_ours)))
        }
        Value::Object(fields) => {
            fields.iter().find_map(|(key, it)| find_foreign_file(key, it, is_ours))
        }
        _ => None,
    }
}

/// Whether the saved VM has an IOMMU, which it keeps after its last device has been removed.
pub fn has_iommu(saved: &Saved) -> bool {
    items(&saved.manifest.layout["vm_config"]["user_devices"]).iter().any(|it| it["id"] == IOMMU_ID)
}

pub fn layout_of(saved: &Saved) -> anyhow::Result<Layout> {
    Layout::deserialize(&saved.manifest.layout)
        .context("the snapshot describes no VM of cloud-hypervisor")
}

/// `vm` is the tenant as cloud-hypervisor would get it, from `flags`.
pub fn adapt(
    saved: &Saved,
    vm: &TenantSpec,
    flags: &EngineFlags,
    pinning: &Pinning,
    offers: &[Offer],
    folder: &Path,
) -> anyhow::Result<Layout> {
    let mut layout = layout_of(saved)?;
    let config = &mut layout.vm_config;
    move_paths(config, &layout.folder, folder);
    let is_whole =
        config.is_object() && ["serial", "console"].iter().all(|key| config[key].is_object());
    ensure!(
        is_whole
            && items(&config["disks"]).len() == vm.disks.len()
            && items(&config["net"]).len() == vm.net.len(),
        "the snapshot describes another VM"
    );
    let functions =
        ["user_devices", "generic_vhost_user"].iter().flat_map(|list| items(&config[list]));
    let is_ours = |it: &Value| {
        offers
            .iter()
            .any(|offer| it["id"] == *offer.id && it["socket"].as_str() == offer.socket.to_str())
    };
    ensure!(
        FOREIGN.iter().all(|list| config[list].is_null())
            && functions.clone().all(is_ours)
            && functions.count() == offers.len(),
        "the snapshot's VM has other devices than this tenant, and those would not be protected"
    );
    adapt_to_launch(config, vm, flags, pinning);
    for (saved, disk) in config["disks"].as_array_mut().into_iter().flatten().zip(&vm.disks) {
        let saved = saved.as_object_mut().context("the snapshot describes another VM")?;
        ensure!(
            saved.get("vhost_user") == Some(&disk.vhost_user.into()),
            "a disk has to be of the same kind as the saved one"
        );
        saved.insert("path".into(), json!(disk.path));
        saved.insert("readonly".into(), disk.readonly.into());
        saved.insert("backing_files".into(), disk.written.is_on("backing_files").into());
    }
    let pairs = Vec::from_iter(flags.all_values().flat_map(|(_, keys)| keys.pairs()));
    let boot_files = vm.boot_files();
    let is_named = |key: &str, path: &str| {
        let mut pairs = pairs.iter().filter(|pair| Path::new(pair.value) == Path::new(path));
        match key {
            // These are written, so a file that the tenant only reads must not stand there.
            "file" => pairs.any(|pair| pair.key == key),
            _ => {
                pairs.next().is_some()
                    || path == DEFAULT_RNG
                    || boot_files.iter().any(|it| it.1 == Path::new(path))
            }
        }
    };
    if let Some(path) = find_foreign_file("", config, &is_named) {
        anyhow::bail!("the snapshot's VM has the file {path:?}, which this tenant does not name");
    }
    Ok(layout)
}

#[test]
fn a_file_is_found_at_any_depth() {
    let config = json!({ "payload": { "cmdline": "/a" }, "memory": { "zones": [{ "file": "/b" }, { "file": "/c" }] } });
    assert_eq!(find_foreign_file("", &config, &|_, path| path == "/b"), Some("/c"));
    assert_eq!(find_foreign_file("", &config, &|_, path| path != "/a"), None);
    let config = json!({ "platform": { "oem_strings": ["x"] }, "serial": ["/d", "File"] });
    assert_eq!(find_foreign_file("", &config, &|_, _| true), Some("/d"));
}
