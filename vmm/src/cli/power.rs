//! `ringfence wait`, `stop`, `reboot`, `pause` and `resume`.

use std::time::Duration;

use clap::Args;
use hyper::Method;
use serde_json::json;

use super::output::{Output, plain};
use crate::api::client::{self, Stream};
use crate::api::{self, End};
use crate::config::values::run_timeout;
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};
use crate::tenant::last_words;
use crate::tenant::life::GuestState;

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
/// The command exits with 4 if the guest had to be cut off, and with 1 if it had crashed.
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
    threads::runtime()?.block_on(client::call(name, Method::PUT, route, body, patience)).map(drop)
}

async fn await_end(name: &TenantName, patience: Duration) -> anyhow::Result<End> {
    let end = async { Stream::open(name, api::EVENTS).await?.await_end(name).await };
    if let Ok(end) = tokio::time::timeout(patience, end).await {
        return client::or_after_end(name, end, |name| last_words::status_of(name)?.ended);
    }
    let status = client::get::<api::TenantStatus>(name, api::STATUS, client::PATIENCE_AMONG_MANY);
    let why = match status.await.map(|status| status.life.guest_state) {
        Ok(state @ (GuestState::Paused | GuestState::Crashed)) => {
            format!("; its guest is {}", state.name())
        }
        _ => String::new(),
    };
    Err(Ending::TimedOut.because(format!("{name} still runs{why}")))
}

impl Wait {
    pub fn execute(self, output: Output) -> anyhow::Result<u8> {
        let (name, patience) = (&self.name, self.timeout.unwrap_or(Duration::MAX));
        let End { exit_code: code, reason } =
            threads::runtime()?.block_on(await_end(name, patience))?;
        let why = reason.as_ref().map_or(String::new(), |reason| format!(": {}", plain(reason)));
        let end = json!({ "tenant": name.to_string(), "exit_code": code, "reason": reason });
        output.print(&end, || format!("{name} has ended with {code}{why}"))?;
        Ok(code)
    }
}

impl Stop {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let End { exit_code, reason } = threads::runtime()?.block_on(client::stop(&self.name))?;
        let Some(reason) = reason else { return report(&self.name, "has ended", output) };
        let ending =
            if exit_code == Ending::TimedOut as u8 { Ending::TimedOut } else { Ending::Failed };
        Err(ending.because(format!("{} has ended: {reason}", self.name)))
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
