//! `ringfence events`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use clap::Args;
use tokio::task::{JoinHandle, JoinSet};

use crate::api;
use crate::api::client::Stream;
use crate::process::outcome::Ending;
use crate::process::{TenantName, socket, threads};

const SEARCH_PAUSE: Duration = Duration::from_millis(500);

/// Print the recent and the coming events, as lines of JSON
///
/// With names it ends when those tenants have. Without, it follows every tenant, new ones too.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence events t1 | jq 'select(.event == \"fault\")'")]
pub struct Events {
    names: Vec<TenantName>,
}

/// Prints a tenant's events until it ends.
async fn follow(name: TenantName) -> anyhow::Result<()> {
    let mut events = Stream::open(&name, api::EVENTS).await?;
    // Whole lines only, so that tenants' lines do not mix.
    while let Some(lines) = events.next_lines().await? {
        io::stdout().write_all(&lines)?;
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
        for name in socket::names()? {
            followed.entry(name.clone()).or_insert_with(|| tokio::spawn(follow(name)));
        }
        tokio::time::sleep(SEARCH_PAUSE).await;
    }
}

impl Events {
    pub fn execute(self) -> anyhow::Result<Ending> {
        threads::runtime()?.block_on(async {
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
