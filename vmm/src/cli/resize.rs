//! `ringfence resize`.

use std::time::Duration;

use clap::Args;
use hyper::Method;
use ringfence_policies::options::format_size;
use serde_json::json;

use super::output::Output;
use crate::api::{self, client};
use crate::config::values::{memory_size, run_timeout};
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};

/// Take memory from a running guest, or give it back, and wait until the guest has that size
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence resize t1 1G")]
pub struct Resize {
    name: TenantName,
    /// What the guest is to have, up to all its RAM
    #[arg(value_parser = memory_size)]
    size: u64,
    /// Stop waiting after this time, with 4. The guest goes on trying
    #[arg(long, value_parser = run_timeout, default_value = "30s")]
    timeout: Duration,
}

impl Resize {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let Self { name, size: size_bytes, timeout } = self;
        let body = serde_json::to_vec(&api::Resize {
            size_bytes,
            timeout_ms: Some(timeout.as_millis() as u64),
        })?;
        let call = client::call(&name, Method::PUT, api::RESIZE, body, timeout + client::PATIENCE);
        threads::runtime()?.block_on(call)?;
        let report = json!({ "tenant": name.to_string(), "size_bytes": size_bytes });
        output.print(&report, || format!("{name} has {}", format_size(size_bytes)))?;
        Ok(Ending::Done)
    }
}
