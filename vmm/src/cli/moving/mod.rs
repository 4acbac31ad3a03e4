//! `ringfence migrate` and `ringfence upgrade`, and what they have in common.

use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::list::keep_labelled;
use super::output::{Output, plain};
use super::snapshot::explain;
use crate::api::{self, client};
use crate::config::Label;
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};
use crate::tenant::snapshot::stream::{Kind, decode, misplaced};
use crate::tenant::snapshot::{FramesIn, Report, Step};

mod migrate;
mod receive;
mod upgrade;

pub use migrate::Migrate;
pub use receive::{Receive, awaited_socket, take_call};
pub use upgrade::Upgrade;

const BAR: &str = "{prefix} round {msg} [{wide_bar}] {binary_bytes} of {binary_total_bytes}";

#[derive(Args)]
struct Choice {
    /// Every tenant with this label, one after the other, in place of names: key=value
    #[arg(long)]
    label: Vec<Label>,
    /// Only check that it would work
    #[arg(long)]
    dry_run: bool,
    /// Leave a guest where it is if it writes memory so fast that the last round of copying would take longer [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = super::policy::timeout)]
    max_outage: Option<Duration>,
}

#[derive(Serialize)]
struct Moved {
    tenant: String,
    outcome: Ending,
    reason: Option<String>,
    #[serde(flatten)]
    report: Option<Report>,
}

impl Choice {
    fn wish(&self) -> anyhow::Result<Vec<u8>> {
        let default = api::Wish::default();
        let max_outage_ms =
            self.max_outage.map_or(default.max_outage_ms, |it| it.as_millis() as u64);
        Ok(serde_json::to_vec(&api::Wish { max_outage_ms, dry_run: self.dry_run })?)
    }

    fn tenants(&self, names: &[TenantName]) -> anyhow::Result<Vec<TenantName>> {
        anyhow::ensure!(
            names.is_empty() != self.label.is_empty(),
            "give the tenants' names or --label"
        );
        if !names.is_empty() {
            return Ok(names.into());
        }
        let mut answers = threads::runtime()?.block_on(client::survey(client::PATIENCE))?;
        keep_labelled(&mut answers, &self.label);
        if answers.is_empty() {
            return Err(Ending::Refused
                .because("no running tenant has those labels; `ringfence list` shows them"));
        }
        let name = |(name, answer): (_, anyhow::Result<_>)| answer.map(|_| name);
        answers
            .into_iter()
            .map(name)
            .collect::<Result<_, _>>()
            .context("nothing was moved, because a tenant's labels are unknown")
    }

    /// A tenant that stays does not hold up the others. `work` returns its report, and that in words.
    fn each(
        &self,
        tenants: &[TenantName],
        output: Output,
        work: impl Fn(&TenantName) -> anyhow::Result<(Report, String)>,
    ) -> anyhow::Result<Ending> {
        let mut all = Vec::new();
        for name in tenants {
            let checked = work(name).and_then(|(report, text)| match &report.failure {
                Some(failure) => Err(anyhow!("{text}, but {failure}")),
                None => Ok((report, text)),
            });
            let (outcome, reason) = checked.as_ref().map_or_else(
                |it| (Ending::of(it), Some(format!("{it:#}"))),
                |_| (Ending::Done, None),
            );
            reason.iter().for_each(|reason| log::error!("{}", plain(reason)));
            let (report, text) = checked.ok().unzip();
            text.filter(|_| !output.json).map(|text| output.line(&(), || text)).transpose()?;
            all.push(Moved { tenant: name.to_string(), outcome, reason, report });
        }
        output.json.then(|| output.print(&all, String::new)).transpose()?;
        let first = all.first().map_or(Ending::Done, |it| it.outcome);
        // A refusal promises that nothing has changed.
        let is_refusal = |it: &Moved| {
            it.outcome == Ending::Refused || self.dry_run && it.outcome == Ending::Done
        };
        Ok(match () {
            _ if all.iter().all(|it| it.outcome == first) => first,
            _ if all.iter().all(is_refusal) => Ending::Refused,
            _ => Ending::Failed,
        })
    }
}

/// Shows the progress until the tenant reports. `has_left` is called once its guest runs elsewhere.
fn follow(
    name: &TenantName,
    from: &mut FramesIn,
    mut has_left: impl FnMut(),
) -> anyhow::Result<Report> {
    let style = ProgressStyle::with_template(BAR)?.progress_chars("=> ");
    let bar = ProgressBar::no_length().with_style(style).with_prefix(name.to_string());
    loop {
        let (kind, payload) = from.frame().map_err(|error| match explain(name, error) {
            refusal if Ending::of(&refusal) == Ending::Refused => refusal,
            _ => anyhow!("{name} has ended without a word; `ringfence status` here and at the destination shows whether its guest still runs"),
        })?;
        match kind {
            Kind::Report => return decode(payload),
            Kind::Step => match decode(payload)? {
                Step::Progress { round, done, total } => {
                    bar.set_length(total);
                    bar.set_message(round.to_string());
                    bar.set_position(done);
                }
                Step::Running => has_left(),
                Step::Failed(reason) => return Err(anyhow!("{name} says: {reason}")),
                _ => {}
            },
            _ => return Err(misplaced(kind)),
        }
    }
}

fn describe_times(report: &Report) -> String {
    let Report { pause_ms, outage_ms, park_ms, wake_ms, .. } = report;
    match outage_ms {
        0 => format!("its vCPUs paused for {pause_ms} ms, and no device was stopped"),
        _ => format!(
            "its vCPUs paused for {pause_ms} ms, and its network was out for {outage_ms} ms, of which its drivers took {} ms",
            park_ms + wake_ms
        ),
    }
}
