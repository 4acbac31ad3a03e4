//! One tenant's part of `ringfence policy set`.

use std::time::Duration;

use anyhow::Context;
use ringfence_backend::iommu::Outcome;
use ringfence_policies::{Policy, Way};
use serde::{Deserialize, Serialize};

use super::pods::Pod;
use crate::api::{self, SetPolicy, TenantStatus, client};
use crate::cli::output::plain;
use crate::config::tenant_file::{self, Saved};
use crate::process::outcome::Ending;
use crate::process::{TenantName, socket};

#[derive(Clone)]
pub struct Job {
    pub policy: Policy,
    pub dry_run: bool,
    pub save: bool,
    pub timeout: Duration,
    pub trial: Option<Duration>,
}

#[derive(Clone)]
pub enum Target {
    Tenant(TenantName),
    Pod(Pod),
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Report {
    /// Empty for a pod whose node has not named its tenant.
    #[serde(skip_serializing_if = "String::is_empty")]
    tenant: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    /// `None` if it was not tried, after too many failures or a signal.
    pub outcome: Option<Ending>,
    from: Option<String>,
    to: String,
    /// How the switch would go, after a dry run.
    switch: Option<Way>,
    /// How the tenant goes back after a trial.
    pub way_back: Option<Way>,
    pause_ms: Option<u64>,
    kept_in_place: u64,
    pub reason: Option<String>,
    dry_run: bool,
}

pub fn in_words(way: Way) -> &'static str {
    match way {
        Way::Live => "live",
        Way::Drain => "by a drain, which may restart a NIC",
        Way::Restart => "by a restart of each NIC",
    }
}

pub fn pause_in_words(pause_ms: u64) -> String {
    match pause_ms {
        0 => ", without a pause".into(),
        _ => format!(", with a pause of {pause_ms} ms"),
    }
}

impl Job {
    pub fn report(&self, target: &Target) -> Report {
        let report =
            Report { to: self.policy.to_string(), dry_run: self.dry_run, ..Report::default() };
        match target {
            Target::Tenant(name) => Report { tenant: name.to_string(), ..report },
            Target::Pod(pod) => Report {
                pod: Some(format!("{}/{}", pod.namespace, pod.name)),
                node: pod.node.clone(),
                ..report
            },
        }
    }

    /// Ahead of the switch, which goes on whatever becomes of this command.
    async fn save(&self, name: &TenantName) -> anyhow::Result<Option<Saved>> {
        let status: TenantStatus = client::get(name, api::STATUS, self.timeout).await?;
        let saved = socket::file_of(name, status.file)
            .context("it was not launched with --config, so there is no file to save to")
            .and_then(|path| match self.dry_run {
                true => tenant_file::with_policy(&path, &self.policy).map(|_| None),
                false => tenant_file::save_policy(&path, &self.policy).map(Some),
            });
        saved.map_err(|error| Ending::Refused.because(format!("{error:#}")))
    }

    async fn switch(&self, name: &TenantName, report: &mut Report) -> anyhow::Result<()> {
        let timeout_ms = Some(self.timeout.as_millis() as u64);
        let for_ms = self.trial.map(|time| time.as_millis() as u64);
        let wish =
            SetPolicy { policy: report.to.clone(), dry_run: self.dry_run, timeout_ms, for_ms };
        let switched = client::set_policy(name, &wish).await?;
        (report.from, report.switch, report.way_back) =
            (Some(switched.from), switched.switch, switched.way_back);
        match switched.outcome {
            Outcome::Done { pause_ms, kept_in_place } => {
                report.pause_ms = (!self.dry_run).then_some(pause_ms);
                report.kept_in_place = kept_in_place;
                Ok(())
            }
            Outcome::Refused { reason } => Err(Ending::Refused.because(reason)),
            Outcome::TimedOut { reason } => Err(Ending::TimedOut.because(reason)),
        }
    }

    /// Asks after a failure whether the switch may still happen. A tenant that does not answer may yet act on it.
    async fn may_still_switch(&self, name: &TenantName) -> bool {
        let status = client::get::<TenantStatus>(name, api::STATUS, client::PATIENCE);
        let Ok(TenantStatus { protection, .. }) = status.await else { return true };
        protection.busy || protection.requested_policy == self.policy.to_string()
    }

    async fn save_and_switch(&self, name: &TenantName, report: &mut Report) -> anyhow::Result<()> {
        if self.save && !self.dry_run {
            // A dry run comes first, so that the file never has a policy with which the tenant could not launch.
            Self { dry_run: true, ..self.clone() }.switch(name, report).await?;
        }
        let saved = if self.save { self.save(name).await? } else { None };
        let Err(error) = self.switch(name, report).await else { return Ok(()) };
        let Some(saved) = saved else { return Err(error) };
        if Ending::of(&error) != Ending::Refused && self.may_still_switch(name).await {
            return Err(
                Ending::of(&error).because(format!("{error:#}; its file has the new policy"))
            );
        }
        saved.take_back().with_context(|| format!("{error:#}"))?;
        Err(error)
    }

    pub async fn run(self, target: Target) -> Report {
        let mut report = self.report(&target);
        let result = match target {
            Target::Tenant(name) => self.save_and_switch(&name, &mut report).await,
            Target::Pod(pod) => match pod.switch(&self).await {
                Ok(of_node) => return Report { pod: report.pod, node: report.node, ..of_node },
                Err(error) => Err(error),
            },
        };
        report.outcome = Some(result.as_ref().map_or_else(Ending::of, |()| Ending::Done));
        Report { reason: result.err().map(|error| format!("{error:#}")), ..report }
    }
}

impl Report {
    fn done(&self) -> String {
        let mut text = format!("{} -> {}", self.from.as_deref().unwrap_or_default(), self.to);
        if self.dry_run {
            text += " would fit";
        }
        text.extend(self.switch.map(|way| format!(", {}", in_words(way))));
        text.extend(self.pause_ms.map(pause_in_words));
        let way_back = self.way_back.filter(|_| self.dry_run);
        text.extend(way_back.map(|way| format!("; the way back is {}", in_words(way))));
        if self.kept_in_place > 0 {
            text += &format!("; {} earlier buffers stay in place", self.kept_in_place);
        }
        text
    }

    pub fn text(&self) -> String {
        let reason = self.reason.as_deref().unwrap_or_default();
        let what = match self.outcome {
            None => "skipped, after too many failures or a signal".into(),
            Some(Ending::Done) => self.done(),
            Some(Ending::Refused) => format!("refused: {reason}"),
            Some(Ending::TimedOut) => format!("timed out: {reason}"),
            Some(Ending::Failed | Ending::Restartable) => format!("failed: {reason}"),
        };
        let place = self.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        plain(&format!("{}{place}: {what}", self.pod.as_ref().unwrap_or(&self.tenant)))
    }
}
