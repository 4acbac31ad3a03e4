//! `ringfence events`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use clap::Args;
use http_body_util::BodyExt;
use hyper::Method;
use tokio::task::{JoinHandle, JoinSet};

use crate::control::{self, TenantName, api, client};
use crate::outcome::Ending;

const SEARCH_PAUSE: Duration = Duration::from_millis(500);
const MAX_LINE: usize = 64 << 10;

/// Print the recent and the coming events, as lines of JSON
///
/// With names it ends when those tenants have. Without, it follows every tenant, new ones too.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence events t1 | jq 'select(.event == \"fault\")'")]
pub struct Events {
    names: Vec<TenantName>,
}

/// Until the tenant ends.
async fn follow(name: TenantName) -> anyhow::Result<()> {
    let mut body = client::send(&name, Method::GET, api::EVENTS, Vec::new()).await?;
    let mut pending = Vec::new();
    while let Some(Ok(frame)) = body.frame().await {
        pending.extend(frame.into_data().unwrap_or_default());
        // Whole lines only, so that tenants' lines do not mix.
        let whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        io::stdout().write_all(pending.drain(..whole).as_slice())?;
        anyhow::ensure!(pending.len() < MAX_LINE, "{name} sent a line without an end");
    }
    Ok(())
}

async fn follow_all() -> anyhow::Result<()> {
    let mut followed: BTreeMap<TenantName, JoinHandle<anyhow::Result<()>>> = BTreeMap::new();
    loop {
        let ended =
            followed.iter().filter(|(_, task)| task.is_finished()).map(|(name, _)| name.clone());
        for name in ended.collect::<Vec<_>>() {
            let Some(task) = followed.remove(&name) else { continue };
            // Only the output's failure matters: a tenant that cannot be reached is tried again.
            task.await?.or_else(|error| error.downcast::<io::Error>().map_or(Ok(()), Err))?;
        }
        for name in control::names()? {
            followed.entry(name.clone()).or_insert_with(|| tokio::spawn(follow(name)));
        }
        tokio::time::sleep(SEARCH_PAUSE).await;
    }
}

impl Events {
    pub fn execute(self) -> anyhow::Result<Ending> {
        control::runtime()?.block_on(async {
            if self.names.is_empty() {
                follow_all().await?;
            }
            let mut tasks: JoinSet<_> = self.names.into_iter().map(follow).collect();
            while let Some(result) = tasks.join_next().await {
                result??;
            }
            Ok(Ending::Done)
        })
    }
}
