//! `ringfence policy set`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use ringfence_policies::options::{OptionError, Pair};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::job::{Job, Target};
use super::pods::Selection;
use crate::api::{self, client};
use crate::cli::list::keep_labelled;
use crate::cli::output::Output;
use crate::config::Label;
use crate::process::TenantName;
use crate::process::outcome::Ending;

/// Switch running tenants to a policy, and wait until its protection holds
///
/// `ringfence policy explain` says whether a NIC would be restarted. Addresses, routes and connections stay.
#[derive(Args)]
#[command(
    override_usage = "ringfence policy set [OPTIONS] [TENANT]... <POLICY>",
    after_help = "\
Examples:
  ringfence policy set t1 shared,invalidation=strict --save
  ringfence policy set --label tier=web --max-failures 2 bounce
  ringfence policy set --pods app=web --namespace shop shared
  ringfence policy set t1 persistent --for 60s"
)]
pub struct Set {
    /// The tenants' names, and last the policy, with any ,key=value
    #[arg(required = true, value_name = "TENANT|POLICY")]
    words: Vec<String>,
    /// Every tenant with this label, in place of names: key=value
    #[arg(long)]
    label: Vec<Label>,
    /// --pods passes this to a node, so that another pod's hung tenant holds nothing up
    #[arg(long, hide = true, default_value = "")]
    name_prefix: String,
    #[command(flatten)]
    selection: Selection,
    /// Only say whether each could switch
    #[arg(long)]
    dry_run: bool,
    /// Write the policy to the file that each tenant was launched from
    #[arg(long)]
    save: bool,
    /// Try it on one tenant for this time, and print the figures before and after. The tenant goes back by itself
    #[arg(long = "for", value_name = "TIME", value_parser = crate::config::values::span, conflicts_with_all = ["save", "label"])]
    trial: Option<Duration>,
    /// How long each guest may take
    #[arg(long, default_value = "30s", value_parser = timeout)]
    timeout: Duration,
    /// Start no more switches after this many have failed
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    max_failures: u32,
    /// How many tenants switch at a time
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    parallel: u32,
}

pub fn timeout(value: &str) -> Result<Duration, OptionError> {
    Pair { key: "timeout", value }
        .duration(Duration::from_millis(1)..=Duration::from_millis(api::MAX_TIMEOUT_MS))
}

/// Returns a flag that a signal to end sets. A file and its tenant agree only once its switch is over.
fn put_off_signals() -> std::io::Result<Arc<AtomicBool>> {
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signals, is_interrupted) = (signal(kind)?, is_interrupted.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                is_interrupted.store(true, Relaxed);
                log::warn!("waiting for the switches under way, so that their files are right");
            }
        });
    }
    Ok(is_interrupted)
}

impl Set {
    async fn tenants(&self, names: &[String]) -> anyhow::Result<VecDeque<TenantName>> {
        if names.is_empty() == self.label.is_empty() {
            anyhow::bail!("give the tenants' names or --label, and then the policy");
        }
        let mut tenants = VecDeque::new();
        for name in names {
            let name = name
                .parse()
                .map_err(|fix| anyhow::anyhow!("{name:?} is no tenant's name; {fix}"))?;
            if !tenants.contains(&name) {
                tenants.push_back(name);
            }
        }
        if !self.label.is_empty() {
            let mut answers =
                client::survey_by_prefix(&self.name_prefix, self.timeout.min(client::PATIENCE))
                    .await?;
            keep_labelled(&mut answers, &self.label);
            for (name, answer) in answers {
                answer.context("nothing was switched, because a tenant's labels are unknown")?;
                tenants.push_back(name);
            }
        }
        match tenants.is_empty() {
            true => Err(Ending::Refused
                .because("no running tenant has those labels; `ringfence list` shows them")),
            false => Ok(tenants),
        }
    }

    async fn targets(&self, names: &[String]) -> anyhow::Result<VecDeque<Target>> {
        let Some(selector) = &self.selection.pods else {
            return Ok(self.tenants(names).await?.into_iter().map(Target::Tenant).collect());
        };
        anyhow::ensure!(names.is_empty(), "give the tenants' names or --pods, and then the policy");
        let pods = self.selection.find(selector).await;
        let pods = pods.map_err(|error| Ending::Refused.because(format!("{error:#}")))?;
        Ok(pods.into_iter().map(Target::Pod).collect())
    }

    pub async fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let (policy, names) = self.words.split_last().context("give a policy")?;
        let job = Job {
            policy: policy.parse()?,
            dry_run: self.dry_run,
            save: self.save,
            timeout: self.timeout,
            trial: self.trial,
        };
        if let Some(time) = self.trial.filter(|_| !self.dry_run) {
            let tenants = self.tenants(names).await?;
            anyhow::ensure!(tenants.len() == 1, "--for tries one tenant at a time; name one");
            return super::trial::run(job, &tenants[0], time, output).await;
        }
        let mut waiting = self.targets(names).await?;
        let is_interrupted = if self.save { put_off_signals()? } else { Arc::default() };
        let (total, mut running, mut reports, mut failures) =
            (waiting.len(), JoinSet::new(), Vec::new(), 0);
        while reports.len() < total {
            // A dry run changes nothing, so it may as well show every failure.
            while running.len() < self.parallel as usize
                && (failures < self.max_failures || self.dry_run)
                && !is_interrupted.load(Relaxed)
            {
                let Some(target) = waiting.pop_front() else { break };
                running.spawn(job.clone().run(target));
            }
            let skipped = || waiting.pop_front().map(|target| job.report(&target));
            let Some(report) = running.join_next().await.transpose()?.or_else(skipped) else {
                break;
            };
            failures += u32::from(report.reason.is_some());
            let progress =
                if total > 1 { format!("[{}/{total}] ", reports.len() + 1) } else { String::new() };
            match output.json {
                true if total > 1 => eprintln!("{progress}{}", report.text()),
                true => {}
                false => output.line(&(), || format!("{progress}{}", report.text()))?,
            }
            reports.push(report);
        }
        if output.json {
            output.print(&reports, String::new)?;
        }
        let any = |ending| reports.iter().any(|report| report.outcome == Some(ending));
        Ok(match () {
            _ if any(Ending::TimedOut) => Ending::TimedOut,
            _ if any(Ending::Failed) => Ending::Failed,
            // A refusal promises that nothing has changed.
            _ if any(Ending::Refused) && any(Ending::Done) && !self.dry_run => Ending::Failed,
            _ if any(Ending::Refused) => Ending::Refused,
            _ if reports.iter().any(|report| report.outcome.is_none()) => Ending::Failed,
            _ => Ending::Done,
        })
    }
}
