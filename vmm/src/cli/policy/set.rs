//! `ringfence policy set`.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use ringfence_backend::iommu::Outcome;
use ringfence_policies::Policy;
use ringfence_policies::options::{OptionError, Pair};
use serde::Serialize;
use tokio::task::JoinSet;

use crate::cli::list::keep_labelled;
use crate::cli::output::{Output, plain};
use crate::control::api::{self, SetPolicy, TenantStatus};
use crate::control::{Label, TenantName, client};
use crate::outcome::Ending;
use crate::tenant_file;

/// Switch running tenants to a policy, and wait until the old one is gone from the host IOMMU
///
/// Each NIC loses its link for a moment. Addresses, routes and connections stay.
#[derive(Args)]
#[command(
    override_usage = "ringfence policy set [OPTIONS] [TENANT]... <POLICY>",
    after_help = "\
Examples:
  ringfence policy set t1 shared,invalidation=strict --save
  ringfence policy set --label tier=web --max-failures 2 bounce"
)]
pub struct Set {
    /// The tenants' names, and last the policy, with any ,key=value
    #[arg(required = true, value_name = "TENANT|POLICY")]
    words: Vec<String>,
    /// Every tenant with this label, in place of names: key=value
    #[arg(long)]
    label: Vec<Label>,
    /// Only say whether each could switch
    #[arg(long)]
    dry_run: bool,
    /// Write the policy to the file that each tenant was launched from
    #[arg(long)]
    save: bool,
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

fn timeout(value: &str) -> Result<Duration, OptionError> {
    Pair { key: "timeout", value }
        .duration(Duration::from_millis(1)..=Duration::from_millis(api::MAX_TIMEOUT_MS))
}

#[derive(Clone)]
struct Job {
    policy: Policy,
    dry_run: bool,
    save: bool,
    timeout: Duration,
}

#[derive(Serialize)]
struct Report {
    tenant: String,
    /// `None` if it was not tried, after too many failures.
    outcome: Option<Ending>,
    from: Option<String>,
    to: String,
    pause_ms: Option<u64>,
    reason: Option<String>,
    dry_run: bool,
}

impl Job {
    fn report(&self, name: &TenantName) -> Report {
        let (tenant, to, dry_run) = (name.to_string(), self.policy.to_string(), self.dry_run);
        Report { tenant, outcome: None, from: None, to, pause_ms: None, reason: None, dry_run }
    }

    async fn switch(&self, name: &TenantName, report: &mut Report) -> anyhow::Result<()> {
        let mut file = None;
        if self.save {
            let status: TenantStatus = client::get(name, api::STATUS, self.timeout).await?;
            let no_file = || {
                Ending::Refused
                    .because("it was not launched with --config, so there is no file to save to")
            };
            let path = file.insert(status.file.ok_or_else(no_file)?);
            tenant_file::with_policy(path, &self.policy)
                .map_err(|error| Ending::Refused.because(format!("{error:#}")))?;
        }
        let timeout_ms = Some(self.timeout.as_millis() as u64);
        let wish = SetPolicy { policy: report.to.clone(), dry_run: self.dry_run, timeout_ms };
        let switched = client::set_policy(name, &wish).await?;
        report.from = Some(switched.from);
        match switched.outcome {
            Outcome::Done { .. } if self.dry_run => return Ok(()),
            Outcome::Done { pause_ms } => report.pause_ms = Some(pause_ms),
            Outcome::Refused { reason } => return Err(Ending::Refused.because(reason)),
            Outcome::TimedOut { reason } => return Err(Ending::TimedOut.because(reason)),
            other => anyhow::bail!("{other:?}"),
        }
        file.map_or(Ok(()), |path| tenant_file::save_policy(&path, &self.policy))
            .context("it has switched")
    }

    async fn run(self, name: TenantName) -> Report {
        let mut report = self.report(&name);
        let result = self.switch(&name, &mut report).await;
        report.outcome = Some(result.as_ref().map_or_else(Ending::of, |()| Ending::Done));
        Report { reason: result.err().map(|error| format!("{error:#}")), ..report }
    }
}

impl Report {
    fn text(&self) -> String {
        let (from, to) = (self.from.as_deref().unwrap_or_default(), &self.to);
        let reason = self.reason.as_deref().unwrap_or_default();
        let what = match (self.outcome, self.pause_ms) {
            (None, _) => "skipped, after too many failures".into(),
            (Some(Ending::Done), Some(pause)) => {
                format!("{from} -> {to}, with a pause of {pause} ms")
            }
            (Some(Ending::Done), None) => format!("{from} -> {to} would fit"),
            (Some(Ending::Refused), _) => format!("refused: {reason}"),
            (Some(Ending::TimedOut), _) => format!("timed out: {reason}"),
            (Some(Ending::Failed), _) => format!("failed: {reason}"),
        };
        plain(&format!("{}: {what}", self.tenant))
    }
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
            let mut answers = client::survey(self.timeout.min(client::PATIENCE)).await?;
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

    pub async fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let (policy, names) = self.words.split_last().context("give a policy")?;
        let job = Job {
            policy: policy.parse()?,
            dry_run: self.dry_run,
            save: self.save,
            timeout: self.timeout,
        };
        let mut waiting = self.tenants(names).await?;
        let (total, mut running, mut reports, mut failures) =
            (waiting.len(), JoinSet::new(), Vec::new(), 0);
        while reports.len() < total {
            // A dry run changes nothing, so it may as well show every failure.
            while running.len() < self.parallel as usize
                && (failures < self.max_failures || self.dry_run)
            {
                let Some(name) = waiting.pop_front() else { break };
                running.spawn(job.clone().run(name));
            }
            let skipped = || waiting.pop_front().map(|name| job.report(&name));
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
            _ => Ending::Done,
        })
    }
}
