//! `ringfence status --json`.

use serde_json::Value;

#[derive(Debug)]
pub struct Status(pub Value);

impl Status {
    #[track_caller]
    pub fn of(name: &str) -> Self {
        let mut status = Value::Null;
        crate::wait_until("the figures are fresh", || {
            let code;
            (code, status) = crate::host::ringfence(&format!("status {name}"));
            assert_eq!(code, 0, "{status}");
            status["busy"] != true
        });
        Self(status)
    }

    /// By a path such as `host/exits`. An object's numbers are added up.
    #[track_caller]
    pub fn count(&self, path: &str) -> u64 {
        match self.0.pointer(&format!("/{path}")) {
            Some(Value::Object(parts)) => parts.values().filter_map(Value::as_u64).sum(),
            value => value.and_then(Value::as_u64).unwrap_or_else(|| panic!("no {path}: {self:?}")),
        }
    }

    #[track_caller]
    pub fn since(&self, earlier: &Self, path: &str) -> u64 {
        self.count(path) - earlier.count(path)
    }

    /// Without the frontend's reports, which come by the clock.
    pub fn requests_since(&self, earlier: &Self) -> u64 {
        self.since(earlier, "host/requests") - self.since(earlier, "host/reports")
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0[key].as_str()
    }

    /// The queue, address and cause of each rejection since the earlier status.
    pub fn rejections_since(&self, earlier: &Self) -> Vec<(Option<&str>, u64, &str)> {
        let all = self.0["rejections"].as_array().unwrap();
        let fresh = &all[all.len().saturating_sub(self.since(earlier, "host/rejected") as usize)..];
        let parts = fresh.iter().map(|it| (it["queue"].as_str(), &it["address"], &it["cause"]));
        parts
            .map(|(queue, at, cause)| (queue, at.as_u64().unwrap(), cause.as_str().unwrap()))
            .collect()
    }

    pub fn device(&self, host_address: &str) -> &Value {
        let mut devices = self.0["devices"].as_array().unwrap().iter();
        devices.find(|device| device["host_address"] == host_address).unwrap()
    }
}
