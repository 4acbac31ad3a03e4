//! What a tenant says of itself. Status, `list`, `top`, JSON and the metrics all show these types.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ringfence_backend::iommu::Figures;
use ringfence_backend::iommu::status::{DeviceStatus, Protection};
use ringfence_policies::{Copying, Way};
use serde::{Deserialize, Serialize};

use super::life::LifeStatus;
use crate::config::Labels;
use crate::process::outcome::Ending;

#[derive(Default, Deserialize, Serialize)]
pub struct TenantStatus {
    pub name: String,
    pub labels: Labels,
    /// The tenant file that it was launched from.
    pub file: Option<PathBuf>,
    pub pid: u32,
    pub engine: String,
    /// The release of the ringfence that runs the tenant.
    #[serde(default)]
    pub version: Option<String>,
    /// The release of cloud-hypervisor. The embedded engine is part of ringfence.
    #[serde(default)]
    pub vmm_version: Option<String>,
    /// The programs that have been upgraded on disk since the launch.
    #[serde(default)]
    pub needs_restart: Vec<String>,
    /// `None` while the tenant runs.
    #[serde(default)]
    pub ended: Option<End>,
    /// `None` on a host with one node.
    #[serde(default)]
    pub numa: Option<NumaStatus>,
    pub vcpus: u16,
    pub memory_bytes: u64,
    /// `None` until it has been measured.
    #[serde(default)]
    pub host_memory: Option<HostMemory>,
    /// Kicks and trapped accesses, in the last second.
    pub exits_per_second: u64,
    /// Whether the guest has been asked to power off.
    #[serde(default)]
    pub stopping: bool,
    /// The images that the guest cannot write until the host has room.
    #[serde(default)]
    pub full_disks: Vec<String>,
    /// The counts of the last second.
    #[serde(default)]
    pub per_second: Figures,
    #[serde(default)]
    pub trial: Option<TrialStatus>,
    /// The terminal of `--serial pty`.
    #[serde(default)]
    pub serial_pty: Option<PathBuf>,
    /// What readers of the log and of the consoles have lost by falling behind.
    #[serde(default)]
    pub dropped_log_lines: u64,
    #[serde(default)]
    pub dropped_console_bytes: u64,
    #[serde(flatten)]
    pub life: LifeStatus,
    #[serde(flatten)]
    pub protection: Protection,
}

/// How a tenant has ended.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct End {
    pub exit_code: u8,
    /// `None` if the code is the guest's own.
    pub reason: Option<String>,
}

impl End {
    pub fn of(verdict: &anyhow::Result<u8>) -> Self {
        match verdict {
            Ok(code) => Self { exit_code: *code, reason: None },
            Err(error) => {
                Self { exit_code: Ending::of(error) as u8, reason: Some(format!("{error:#}")) }
            }
        }
    }

    pub fn unannounced() -> Self {
        let reason = "it has ended without a last word, as when it is killed";
        Self { exit_code: Ending::Failed as u8, reason: Some(reason.into()) }
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub struct NumaStatus {
    /// Each node's share of the resident RAM, by a sample.
    pub ram_percent: BTreeMap<u32, u32>,
    /// The nodes that a vCPU may run on.
    pub vcpu_nodes: Vec<u32>,
    /// The devices that are on another node than some of those.
    pub remote_devices: Vec<String>,
}

/// Where the guest's RAM is. The three add up to all of it.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct HostMemory {
    pub resident_bytes: u64,
    pub swapped_bytes: u64,
    /// Given back, or never touched.
    pub returned_bytes: u64,
}

/// A policy that is set only for a time.
#[derive(Deserialize, Serialize)]
pub struct TrialStatus {
    pub back_to: String,
    pub left_ms: u64,
    /// Why the last try to go back has failed.
    pub failure: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Usability {
    pub policy: String,
    pub usable: bool,
    /// How a switch to it would go, if it is usable.
    #[serde(default)]
    pub switch: Option<Way>,
    pub reason: Option<String>,
    /// Empty unless the policy copies.
    #[serde(default)]
    pub devices: Vec<DeviceCopying>,
}

/// What a policy does for a device that has a driver.
#[derive(Deserialize, Serialize)]
pub struct DeviceCopying {
    pub host_address: String,
    pub driver: String,
    pub copying: Copying,
}

impl DeviceCopying {
    pub fn of(device: DeviceStatus) -> Option<Self> {
        let DeviceStatus { host_address, driver, copying, .. } = device;
        Some(Self { host_address, driver: driver?, copying: copying? })
    }
}
