//! `ringfence upgrade`.

use clap::Args;

use super::{Choice, describe_times, follow};
use crate::api;
use crate::api::client::{self, Stream};
use crate::cli::output::{Output, mebibytes};
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};
use crate::tenant::snapshot::Report;

/// Move running tenants to the ringfence and cloud-hypervisor that are installed now
///
/// A guest keeps its RAM, its NICs and its connections. If only cloud-hypervisor is new, the NICs do not even stop.
#[derive(Args)]
#[command(after_help = "Examples:\n  ringfence upgrade t1\n  ringfence upgrade --label tier=web")]
pub struct Upgrade {
    names: Vec<TenantName>,
    #[command(flatten)]
    choice: Choice,
}

impl Upgrade {
    fn upgrade(&self, name: &TenantName) -> anyhow::Result<(Report, String)> {
        let runtime = threads::runtime()?;
        let events = runtime.block_on(Stream::open(name, api::EVENTS))?;
        let (_, mut from) =
            runtime.block_on(client::begin(name, api::UPGRADE, self.choice.wish()?))?;
        let mut has_successor = false;
        let report = follow(name, &mut from, || has_successor = true)?;
        has_successor.then(|| runtime.block_on(events.await_exit())).transpose()?;
        let programs = report.upgraded.join(" and ");
        let copied = match report.copied_bytes {
            0 => String::new(),
            bytes => format!(
                "; {} of RAM had to be copied, which shared=on would spare",
                mebibytes(bytes)
            ),
        };
        let text = match () {
            _ if programs.is_empty() => format!("{name} runs on the installed programs already"),
            _ if self.choice.dry_run => format!("{name} can move to the new {programs}"),
            _ => format!("{name} runs on the new {programs}; {}{copied}", describe_times(&report)),
        };
        Ok((report, text))
    }

    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        self.choice.each(&self.choice.tenants(&self.names)?, output, |name| self.upgrade(name))
    }
}
