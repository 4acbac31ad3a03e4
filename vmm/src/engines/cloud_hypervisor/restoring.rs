//! Gives a saved guest to a cloud-hypervisor without a VM, as if another one were migrating it there.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::saving::Layout;
use super::{Upstream, consoles};
use crate::config::vm_json::items;
use crate::config::{EngineFlags, KeyValues, Pinning, TenantSpec};
use crate::engines::vfio_user::Offer;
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
const OK: u16 = 1;

/// The commands of cloud-hypervisor's migration protocol.
#[derive(Clone, Copy, Debug)]
enum Command {
    Start = 1,
    Config = 2,
    State = 3,
    Memory = 4,
    Complete = 5,
}

pub struct Restoring {
    saved: Saved,
    layout: Layout,
    socket: PathBuf,
}

pub fn without_vm(mut arguments: EngineFlags) -> EngineFlags {
    let names = Vec::from_iter(
        arguments.names().filter(|it| !PROGRAMS_FLAGS.contains(it)).map(String::from),
    );
    names.iter().for_each(|name| _ = arguments.take(name));
    arguments
}

fn move_paths(value: &mut Value, from: &str, to: &Path) {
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
    let vsock = vm.vsock.as_ref().and_then(|it| it.text("socket"));
    for (place, value) in [("/cpus/affinity", json!(pins)), ("/vsock/socket", json!(vsock))] {
        config.pointer_mut(place).into_iter().for_each(|it| *it = value.clone());
    }
    lead_console(&mut config["serial"], vm.serial.clone());
    lead_console(&mut config["console"], consoles::virtio_console(vm));
}

impl Restoring {
    /// Whether the saved VM has an IOMMU, which it keeps after its last device has been removed.
    pub fn has_iommu(saved: &Saved) -> bool {
        items(&saved.manifest.layout["vm_config"]["user_devices"])
            .iter()
            .any(|it| it["id"] == crate::engines::vfio_user::IOMMU_ID)
    }

    /// `vm` is the tenant as cloud-hypervisor would get it, from `flags`.
    pub fn new(
        saved: Saved,
        vm: &TenantSpec,
        flags: &EngineFlags,
        pinning: &Pinning,
        offers: &[Offer],
        folder: &Path,
    ) -> anyhow::Result<Self> {
        let mut layout = Layout::deserialize(&saved.manifest.layout)
            .context("the snapshot describes no VM of cloud-hypervisor")?;
        let config = &mut layout.vm_config;
        move_paths(config, &layout.folder, folder);
        let is_whole =
            config.is_object() && ["serial", "console"].iter().all(|key| config[key].is_object());
        ensure!(
            is_whole && items(&config["disks"]).len() == vm.disks.len(),
            "the snapshot describes another VM"
        );
        let functions =
            ["user_devices", "generic_vhost_user"].iter().flat_map(|list| items(&config[list]));
        let is_ours = |it: &Value| {
            offers.iter().any(|offer| {
                it["id"] == *offer.id && it["socket"].as_str() == offer.socket.to_str()
            })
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
        }
        Ok(Self { saved, layout, socket: super::saving::workplace(folder).join("incoming.sock") })
    }

    fn send(&mut self, mut peer: &UnixStream) -> anyhow::Result<()> {
        // A command's `length` covers its first part, and the second follows that.
        let mut tell = |command: Command, first: &[u8], second: &[u8]| {
            let (head, mut answer) =
                ([command as u64, first.len() as u64].map(u64::to_le_bytes), [0; 16]);
            [head.as_flattened(), first, second]
                .iter()
                .try_for_each(|part| peer.write_all(part))?;
            peer.read_exact(&mut answer)?;
            ensure!(
                answer.starts_with(&OK.to_le_bytes()),
                "cloud-hypervisor refuses the guest's {command:?}; its log above says why"
            );
            Ok(())
        };
        tell(Command::Start, &[], &[])?;
        tell(Command::Config, &serde_json::to_vec(&self.layout)?, &[])?;
        let state: Value = self.saved.load(|address, bytes| {
            tell(
                Command::Memory,
                [address, bytes.len() as u64].map(u64::to_le_bytes).as_flattened(),
                bytes,
            )
        })?;
        tell(Command::State, &serde_json::to_vec(&state)?, &[])?;
        tell(Command::Complete, &[], &[])
    }

    /// Returns when the guest runs.
    pub fn run(mut self, vmm: &Upstream) -> anyhow::Result<()> {
        let body = json!({ "receiver_url": format!("unix:{}", self.socket.display()) });
        thread::scope(|scope| {
            // The call is answered only at the end.
            let call = thread::Builder::new()
                .spawn_scoped(scope, || vmm.call("PUT", "vm.receive-migration", Some(body)))?;
            while !call.is_finished() {
                match UnixStream::connect(&self.socket) {
                    Ok(peer) => {
                        self.send(&peer)?;
                        break;
                    }
                    Err(_) => thread::sleep(Duration::from_millis(2)),
                }
            }
            call.join().ok().context("the call to cloud-hypervisor has failed")??.into_result()
        })
    }
}
