//! `ringfence wait`, `stop`, `reboot`, `pause` and `resume`.

use std::time::Duration;

use anyhow::Context;
use clap::Args;
use hyper::Method;
use ringfence_backend::iommu::events::Event;
use serde_json::json;

use super::output::{Output, plain};
use crate::control::client::{self, Stream};
use crate::control::{self, TenantName, api};
use crate::flags::run_timeout;
use crate::outcome::Ending;

/// The tenant answers at its own stop timeout.
const REBOOT_PATIENCE: Duration = Duration::from_millis(api::MAX_TIMEOUT_MS + 60_000);

/// Wait until a tenant has ended, and exit as it did
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence wait t1 --timeout 10min")]
pub struct Wait {
    name: TenantName,
    /// Give up after this time, with 4. The tenant runs on
    #[arg(long, value_parser = run_timeout)]
    timeout: Option<Duration>,
}

/// Press a tenant's power button, as SIGTERM does, and wait until the tenant has ended
///
/// A guest that outlasts the tenant's --stop-timeout is cut off, which the tenant's own exit code says.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence stop t1")]
pub struct Stop {
    name: TenantName,
}

/// Press a tenant's power button, and boot its guest again once that is off
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence reboot t1")]
pub struct Reboot {
    name: TenantName,
    /// Reset it at once. It loses what it has not written yet
    #[arg(long)]
    force: bool,
}

/// Stop a guest's vCPUs. Its devices go on, within what the policy lets them reach
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence pause t1")]
pub struct Pause {
    name: TenantName,
}

/// Let a paused guest run again
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence resume t1")]
pub struct Resume {
    name: TenantName,
}

fn report(name: &TenantName, what: &str, output: Output) -> anyhow::Result<Ending> {
    output.print(&json!({ "tenant": name.to_string() }), || format!("{name} {what}"))?;
    Ok(Ending::Done)
}

fn put(name: &TenantName, route: &str, body: Vec<u8>, patience: Duration) -> anyhow::Result<()> {
    control::runtime()?.block_on(client::call(name, Method::PUT, route, body, patience)).map(drop)
}

/// The exit code, and the reason for a failure.
async fn await_end(name: &TenantName) -> anyhow::Result<(u8, Option<String>)> {
    let (mut events, mut end) = (Stream::open(name, api::EVENTS).await?, None);
    while let Some(lines) = events.next_lines().await? {
        for line in lines.split(|byte| *byte == b'\n') {
            if let Ok(Event::Ended { exit_code, reason }) = serde_json::from_slice(line) {
                end = Some((exit_code, reason));
            }
        }
    }
    end.with_context(|| format!("{name} has ended without a last word, as when it is killed"))
}

impl Wait {
    pub fn execute(self, output: Output) -> anyhow::Result<u8> {
        let (name, patience) = (&self.name, self.timeout.unwrap_or(Duration::MAX));
        let end = control::runtime()?
            .block_on(async { tokio::time::timeout(patience, await_end(name)).await });
        let (code, reason) =
            end.map_err(|_| Ending::TimedOut.because(format!("{name} still runs")))??;
        let why = reason.as_ref().map_or(String::new(), |reason| format!(": {}", plain(reason)));
        let end = json!({ "tenant": name.to_string(), "exit_code": code, "reason": reason });
        output.print(&end, || format!("{name} has ended with {code}{why}"))?;
        Ok(code)
    }
}

impl Stop {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        control::runtime()?.block_on(client::stop(&self.name))?;
        report(&self.name, "has ended", output)
    }
}

impl Reboot {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        put(
            &self.name,
            api::REBOOT,
            serde_json::to_vec(&api::Reboot { force: self.force })?,
            REBOOT_PATIENCE,
        )?;
        report(&self.name, "boots again", output)
    }
}

impl Pause {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        put(&self.name, api::PAUSE, Vec::new(), client::PATIENCE)?;
        report(&self.name, "is paused", output)
    }
}

impl Resume {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        put(&self.name, api::RESUME, Vec::new(), client::PATIENCE)?;
        report(&self.name, "runs", output)
    }
}
