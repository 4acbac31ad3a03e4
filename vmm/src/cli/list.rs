//! `ringfence list`, and the tables that `top` shows too.

use clap::Args;
use serde_json::{Value, json};

use super::nics;
use super::output::{Output, count_or_unknown, heading, mebibytes, percent, table};
use crate::api::{TenantStatus, client};
use crate::config::Label;
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};

pub type Answers = Vec<(TenantName, anyhow::Result<TenantStatus>)>;

/// List the running tenants. Reuse and rates are those of the last second
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence list --label tier=web")]
pub struct List {
    /// Only those with this label: key=value
    #[arg(long)]
    label: Vec<Label>,
}

/// One that does not answer stays in, because its labels are unknown.
pub fn keep_labelled(answers: &mut Answers, labels: &[Label]) {
    let has_all = |status: &TenantStatus| {
        labels.iter().all(|it| status.labels.get(&it.key) == Some(&it.value))
    };
    answers.retain(|(_, answer)| answer.as_ref().map_or(true, has_all));
}

pub fn as_json(answers: &Answers) -> Value {
    let entry = |(name, answer): &(TenantName, anyhow::Result<_>)| match answer {
        Ok(status) => json!(status),
        Err(error) => json!({ "name": name.to_string(), "error": format!("{error:#}") }),
    };
    answers.iter().map(entry).collect()
}

fn row(status: &TenantStatus) -> Vec<String> {
    let (protection, now) = (&status.protection, &status.per_second);
    let labels: Vec<_> =
        status.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let version = |version: &Option<String>, program: &str| {
        let is_old = status.needs_restart.iter().any(|it| it == program);
        format!("{}{}", version.as_deref().unwrap_or("-"), if is_old { " (restart)" } else { "" })
    };
    vec![
        status.name.clone(),
        if status.stopping { "stopping" } else { status.life.guest_state.name() }.into(),
        status.life.boots.to_string(),
        match (&protection.switching, &protection.policy_in_force) {
            (Some(switching), _) => format!("{} -> {}", switching.from, switching.to),
            (None, policy) => policy.clone().unwrap_or("(DMA is blocked)".into()),
        },
        status.host_memory.map_or("-".into(), |it| mebibytes(it.resident_bytes)),
        status.host_memory.map_or("-".into(), |it| mebibytes(it.returned_bytes)),
        mebibytes(protection.pinned_bytes),
        protection.pinned_frames.to_string(),
        mebibytes(protection.reachable_bytes),
        percent(now.reuses, now.maps),
        status.exits_per_second.to_string(),
        now.evictions_at_cap.saturating_add(now.evictions_when_idle).to_string(),
        mebibytes(now.bytes_copied),
        count_or_unknown(protection.faults),
        version(&status.version, "ringfence"),
        version(&protection.frontend_version, "frontend"),
        version(&status.vmm_version, "cloud-hypervisor"),
        labels.join(" "),
    ]
}

pub fn as_table(answers: &Answers) -> String {
    let head = heading(&[
        "tenant",
        "state",
        "boots",
        "policy",
        "resident",
        "returned",
        "pinned",
        "frames",
        "reachable",
        "reuse",
        "exits/s",
        "evictions/s",
        "copied/s",
        "faults",
        "version",
        "frontend",
        "vmm",
        "labels",
    ]);
    let rows = answers.iter().map(|(name, answer)| {
        answer.as_ref().map_or_else(|error| vec![name.to_string(), format!("({error:#})")], row)
    });
    let nics = nics::as_table(answers.iter().filter_map(|(_, answer)| answer.as_ref().ok()));
    Vec::from_iter([table([head].into_iter().chain(rows))].into_iter().chain(nics)).join("\n\n")
}

impl List {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let mut answers =
            threads::runtime()?.block_on(client::survey(client::PATIENCE_AMONG_MANY))?;
        keep_labelled(&mut answers, &self.label);
        output.print(&as_json(&answers), || as_table(&answers))?;
        let failure = answers.iter().find_map(|(_, answer)| answer.as_ref().err());
        Ok(failure.map_or(Ending::Done, Ending::of))
    }
}
