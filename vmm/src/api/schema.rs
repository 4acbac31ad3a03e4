//! The control API's routes and bodies. `docs/openapi.yaml` describes them.

use serde::{Deserialize, Serialize};

pub use crate::tenant::moving::Wish;
pub use crate::tenant::status::{DeviceCopying, End, TenantStatus, Usability};
pub use crate::tenant::switching::{SetPolicy, Switched};
pub use crate::tenant::{DEFAULT_TIMEOUT_MS, MAX_TIMEOUT_MS};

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
pub const ADD_DEVICE: &str = "tenant.add-device";
pub const REMOVE_DEVICE: &str = "tenant.remove-device";
pub const SNAPSHOT: &str = "tenant.snapshot";
pub const MIGRATE: &str = "tenant.migrate";
pub const UPGRADE: &str = "tenant.upgrade";
/// What a connection becomes on those three routes.
pub const SNAPSHOT_PROTOCOL: &str = "ringfence-snapshot";
pub const LOG: &str = "tenant.log";
pub const CONSOLE: &str = "tenant.console";
pub const TYPE: &str = "tenant.type";
/// The query that makes the log a stream.
pub const FOLLOW: &str = "follow";

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    /// What the guest is to keep of its RAM.
    pub size_bytes: u64,
    pub timeout_ms: Option<u64>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reboot {
    pub force: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct AddDevice {
    /// A value of `--device`, for one that is on vfio-pci.
    pub device: String,
    /// The value with `pf=` or `managed=on` by which a restored tenant takes it again.
    pub taken_as: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveDevice {
    /// The device's address on the host, or its id.
    pub device: String,
    pub timeout_ms: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct Removed {
    pub host_address: String,
}
