//! What a saved or moving guest needs of the tenant that is to have it.

use std::path::PathBuf;

use anyhow::Context;
use ringfence_backend::iommu::Likeness;
use ringfence_backend::vfio::Deed;
use ringfence_policies::options::format_size;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{DiskSpec, Labels, TenantSpec};
use crate::host::disk::Stamp;

/// The keys of a tenant file that change while a guest runs.
const CHANGING_KEYS: [&str; 3] = ["policy", "balloon", "devices"];

/// What cannot change under a guest.
#[derive(Deserialize, PartialEq, Serialize)]
pub(super) struct Machine {
    engine: String,
    vcpus: u16,
    memory_bytes: u64,
    pub policy: String,
    disks: Vec<String>,
}

impl Machine {
    pub fn of(spec: &TenantSpec, policy: &str, vcpus: u16, memory_bytes: u64) -> Self {
        let disks = spec.disks.iter().map(DiskSpec::as_seen).collect();
        Self {
            engine: spec.engine_name().name().into(),
            vcpus,
            memory_bytes,
            policy: policy.into(),
            disks,
        }
    }

    pub fn describe(&self) -> String {
        let Self { engine, vcpus, memory_bytes, policy, disks } = self;
        let memory = format_size(*memory_bytes);
        format!(
            "the {engine} engine, {vcpus} vCPUs, {memory} of RAM, the policy {policy} and the disks {disks:?}"
        )
    }
}

#[derive(Deserialize, Serialize)]
pub struct Manifest {
    /// The text of a tenant file that launches the same machine.
    pub tenant_file: String,
    /// In its place, the VM as a client of the API socket knows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clients_vm: Option<Value>,
    pub labels: Labels,
    pub(super) machine: Machine,
    /// Whether the tenant had a user of its own, which no tenant file can say.
    pub had_own_user: bool,
    /// Whether the guest has parked, and will start its devices again.
    pub(super) is_parked: bool,
    pub devices: Vec<Likeness>,
    pub(super) disks: Vec<Stamp>,
    /// What the engine needs before it can take the RAM.
    pub layout: Value,
    /// `None` in a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<Moving>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Moving {
    /// The tenant's name where the guest runs now.
    pub from: String,
    /// The policy that the guest moves under, if its own lets devices write all RAM.
    pub through: Option<String>,
    /// Whether such a guest is known to be unable to switch.
    pub rereads_ram: bool,
    /// Whether the destination is only to check that it could take the guest.
    pub is_rehearsal: bool,
    /// The operator's values for `--name`, `--device` and `--disk` at the destination.
    pub name: Option<String>,
    pub devices: Vec<String>,
    pub disks: Vec<String>,
    pub handover: Option<Handover>,
}

/// The descriptors that come with the manifest from a process on the same host, in this order.
#[derive(Default, Deserialize, Serialize)]
pub struct Handover {
    pub deeds: Vec<Deed>,
    /// The guest's address of each region of RAM that has a file. The guest's pages are copied if none has.
    pub ram: Vec<u64>,
    pub heirlooms: Vec<String>,
    /// The sysfs paths of the tenant's devices, which `pf=` does not name.
    pub device_paths: Vec<PathBuf>,
}

/// Each device without its place in the guest, or `None` for one that ringfence would not have written so.
fn devices_on_the_host(tenant: &toml::Table) -> Vec<Option<String>> {
    let on_the_host = |device: &toml::Value| {
        let (taken, place) = device.as_str()?.split_once(",iommu=")?;
        let is_place = |key: &str| key.starts_with("id=") || key.starts_with("pci_device_id=");
        place.split(',').skip(1).all(is_place).then(|| taken.into())
    };
    match tenant.get("devices") {
        Some(toml::Value::Array(devices)) => devices.iter().map(on_the_host).collect(),
        other => other.iter().map(|_| None).collect(),
    }
}

impl Manifest {
    /// A guest could have taken its tenant's process over, and have it ask for any file of the host. So this
    /// takes all that cannot have changed from the tenant file that the launch has recorded. Returns whether
    /// all devices are from that launch too.
    pub fn vouch_for(&mut self, launched: &str) -> anyhow::Result<bool> {
        let read = |text: &str| {
            text.parse::<toml::Table>().context("cannot read the tenant's description")
        };
        let (mut trusted, claimed) = (read(launched)?, read(&self.tenant_file)?);
        let (known, present) = (devices_on_the_host(&trusted), devices_on_the_host(&claimed));
        if let Some(moving) = &mut self.moving {
            (moving.name, moving.devices, moving.disks) = Default::default();
        }
        trusted.retain(|key, _| !CHANGING_KEYS.contains(&key));
        trusted.extend(claimed.into_iter().filter(|(key, _)| CHANGING_KEYS.contains(&&**key)));
        self.tenant_file = toml::to_string(&trusted)?;
        Ok(present.iter().all(|it| it.is_some() && known.contains(it)))
    }
}

#[test]
fn a_tenant_can_ask_for_no_file_and_no_device_that_its_launch_lacked() {
    let launched = "disks = ['path=/d']\ndevices = ['pf=/p,trust=off,iommu=on']\npolicy = 'bounce'";
    let vouch = |claimed: &str| {
        let machine = Machine::of(&TenantSpec::default(), "", 1, 0);
        let rest = r#"{"labels": {}, "had_own_user": false, "is_parked": true, "devices": [], "disks": [], "layout": 0, "moving": {"disks": ["path=/other"]}}"#;
        let mut manifest: Value = serde_json::from_str(rest).unwrap();
        (manifest["tenant_file"], manifest["machine"]) =
            (claimed.into(), serde_json::json!(machine));
        let mut manifest = Manifest::deserialize(manifest).unwrap();
        let is_known = manifest.vouch_for(launched).unwrap();
        assert!(manifest.moving.unwrap().disks.is_empty());
        (is_known, manifest.tenant_file)
    };
    let (is_known, text) = vouch(
        "disks = ['path=/etc/shadow']\nkernel = '/k'\ndevices = ['pf=/p,trust=off,iommu=on,id=a']\npolicy = 'shared'",
    );
    assert!(
        is_known && text.contains("path=/d") && text.contains("shared") && text.contains("id=a"),
        "{text}"
    );
    assert!(!text.contains("shadow") && !text.contains("kernel"), "{text}");
    for devices in [
        "['pf=/p,trust=on,iommu=on']",
        "'path=/q,managed=on'",
        "['pf=/p,trust=off,iommu=on,mac=2']",
    ] {
        assert!(!vouch(&format!("devices = {devices}")).0, "{devices}");
    }
}
