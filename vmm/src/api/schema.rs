//! The control API's routes and bodies. `docs/openapi.yaml` describes them.

use serde::{Deserialize, Serialize};

pub use crate::tenant::status::{DeviceCopying, TenantStatus, Usability};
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
