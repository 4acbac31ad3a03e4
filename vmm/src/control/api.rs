//! The control API's routes and bodies. `docs/openapi.yaml` describes them.

use std::path::PathBuf;

use ringfence_backend::iommu::status::{DeviceStatus, Protection};
use ringfence_backend::iommu::{Figures, Outcome};
use ringfence_policies::{Copying, Way};
use serde::{Deserialize, Serialize};

use super::Labels;
use crate::life::LifeStatus;

pub const ROOT: &str = "/api/v1/";
pub const STATUS: &str = "tenant.status";
pub const POLICIES: &str = "tenant.policies";
pub const SET_POLICY: &str = "tenant.set-policy";
pub const STOP: &str = "tenant.stop";
pub const EVENTS: &str = "tenant.events";
pub const LOAD: &str = "tenant.load";
pub const PAUSE: &str = "tenant.pause";
pub const RESUME: &str = "tenant.resume";
pub const REBOOT: &str = "tenant.reboot";
pub const RESIZE: &str = "tenant.resize";
pub const LOG: &str = "tenant.log";
pub const CONSOLE: &str = "tenant.console";
pub const TYPE: &str = "tenant.type";
/// The query that makes the log a stream.
pub const FOLLOW: &str = "follow";

pub const DEFAULT_TIMEOUT_MS: u64 = 30_000;
pub const MAX_TIMEOUT_MS: u64 = 3_600_000;
pub const MAX_TRIAL_MS: u64 = 24 * 3_600_000;

#[derive(Deserialize, Serialize)]
pub struct TenantStatus {
    pub name: String,
    pub labels: Labels,
    /// The tenant file that it was launched from.
    pub file: Option<PathBuf>,
    pub pid: u32,
    pub engine: String,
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
    /// In the last second.
    #[serde(default)]
    pub per_second: Figures,
    #[serde(default)]
    pub trial: Option<TrialStatus>,
    /// Of `--serial pty`.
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

/// Where the guest's RAM is. The three add up to all of it.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct HostMemory {
    pub resident_bytes: u64,
    pub swapped_bytes: u64,
    /// Given back, or never touched.
    pub returned_bytes: u64,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    /// What the guest is to keep of its RAM.
    pub size_bytes: u64,
    pub timeout_ms: Option<u64>,
}

/// Of a policy that is set only for a time.
#[derive(Deserialize, Serialize)]
pub struct TrialStatus {
    pub back_to: String,
    pub left_ms: u64,
    /// Why the last try to go back has failed.
    pub failure: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reboot {
    pub force: bool,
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

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SetPolicy {
    pub policy: String,
    #[serde(default)]
    pub dry_run: bool,
    pub timeout_ms: Option<u64>,
    /// The tenant goes back to its present policy after this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_ms: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct Switched {
    pub from: String,
    pub to: String,
    /// Of a dry run that would fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<Way>,
    /// Of a trial: how the tenant will go back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub way_back: Option<Way>,
    #[serde(flatten)]
    pub outcome: Outcome,
}
