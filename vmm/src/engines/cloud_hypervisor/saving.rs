//! The state of cloud-hypervisor's VM for a snapshot. ringfence reads the RAM itself, on both engines.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::Api;
use super::plan::is_only_client;
use crate::config::TenantSpec;
use crate::host::disk::{GoOn, Stamp};
use crate::tenant::snapshot::Frozen;

/// cloud-hypervisor writes these in this order, and stops at one that exists already.
const FILES: [&str; 3] = ["config.json", "state.json", "memory-ranges"];
const MOST_BYTES: u64 = 48 << 20;
/// Another process has a part of these devices' state, or they have memory of their own.
const UNSAVABLE: [&str; 8] = [
    "--fs",
    "--generic-vhost-user",
    "--vdpa",
    "--user-device",
    "--pmem",
    "--tpm",
    "--ivshmem",
    "--pvmemcontrol",
];

/// What cloud-hypervisor needs before it can take the RAM, in the names of its migration protocol.
#[derive(Deserialize, Serialize)]
pub struct Layout {
    pub vm_config: Value,
    pub common_cpuid: Value,
    pub memory_manager_data: Value,
    /// The tenant's folder, which many paths in the configuration start with.
    pub folder: String,
}

/// The one folder that cloud-hypervisor may write.
pub fn workplace(tenants_folder: &Path) -> PathBuf {
    tenants_folder.join("saving")
}

pub fn check(spec: &TenantSpec, api: &Api) -> anyhow::Result<()> {
    ensure!(
        is_only_client(spec),
        "a VM with an API socket cannot be saved, because its client may have changed it"
    );
    ensure!(
        api.shared().ram.bytes() > 0,
        "cloud-hypervisor shares a guest's RAM only with a tenant that has a device"
    );
    if let Some(flag) = UNSAVABLE.into_iter().find(|flag| spec.engine_flags.has(flag)) {
        bail!("the state of a device of {flag} cannot be saved");
    }
    ensure!(
        !spec.net.iter().any(|net| net.is_on("vhost_user") || net.has("fd")),
        "a --net with vhost_user= or fd= cannot be saved"
    );
    for disk in &spec.disks {
        let path = disk
            .path
            .as_ref()
            .context("a vhost-user server has one of its disks, whose state cannot be saved")?;
        ensure!(
            disk.readonly || api.files.served.iter().any(|it| it.image.path == *path),
            "cloud-hypervisor writes {} itself, and may not have written all when the guest stops; use a raw file",
            path.display()
        );
    }
    Ok(())
}

/// Each part of cloud-hypervisor's snapshot has its own state as JSON within a string.
fn own_state(part: &Value) -> anyhow::Result<Value> {
    Ok(serde_json::from_str(
        part["snapshot_data"]["state"].as_str().context("a part has no state")?,
    )?)
}

fn describe(api: &Api) -> anyhow::Result<(Layout, Value)> {
    let folder = &api.folder;
    let [config, state, memory] = FILES.map(|name| workplace(folder).join(name));
    let clear = || [&config, &state].into_iter().for_each(|path| _ = fs::remove_file(path));
    clear();
    File::create(memory)?;
    let url = format!("file://{}", workplace(folder).display());
    // The call fails at the RAM, which is what keeps that from being copied into this folder.
    let answer =
        api.upstream.call("PUT", "vm.snapshot", Some(json!({ "destination_url": url })))?;
    let read = |path| {
        anyhow::Ok(serde_json::from_reader::<_, Value>(BufReader::new(
            File::open(path)?.take(MOST_BYTES),
        ))?)
    };
    let both = read(&config).and_then(|config| Ok((config, read(&state)?)));
    clear();
    let (vm_config, state) = both.or_else(|error| answer.into_result().and(Err(error)))?;
    let layout = Layout {
        vm_config,
        common_cpuid: own_state(&state)?["common_cpuid"].take(),
        memory_manager_data: own_state(&state["snapshots"]["memory-manager"])?,
        folder: folder.to_string_lossy().into(),
    };
    Ok((layout, state))
}

pub fn freeze(spec: &TenantSpec, api: &Api, go_on: GoOn) -> anyhow::Result<Frozen> {
    let (mut disks, mut gates) = (Vec::new(), Vec::new());
    for path in spec.disks.iter().flat_map(|disk| &disk.path) {
        let served = api.files.served.iter().find(|it| it.image.path == *path);
        let (stamp, gate) = served.map(|it| it.image.freeze(go_on)).transpose()?.unzip();
        disks.push(
            stamp
                .map_or_else(|| Stamp::at(path, go_on), Ok)
                .with_context(|| path.display().to_string())?,
        );
        gates.push(gate);
    }
    let (layout, state) = describe(api).context("cloud-hypervisor cannot describe its VM")?;
    Ok(Frozen { layout: json!(layout), state, disks, hold: Box::new(gates) })
}
