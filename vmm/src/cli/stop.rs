//! `ringfence stop`.

use clap::Args;
use serde_json::json;

use super::output::Output;
use crate::control::{self, TenantName, client};
use crate::outcome::Ending;

/// Press a tenant's power button, as SIGTERM does, and wait until the tenant has ended
///
/// A guest that outlasts the tenant's --stop-timeout is cut off, which the tenant's own exit code says.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence stop t1")]
pub struct Stop {
    name: TenantName,
}

impl Stop {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let name = self.name;
        control::runtime()?.block_on(client::stop(&name))?;
        output.print(&json!({ "tenant": name.to_string() }), || format!("{name} has ended"))?;
        Ok(Ending::Done)
    }
}
