//! `ringfence policy set --for`. The tenant ends the trial itself, whatever becomes of this command.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use ringfence_backend::iommu::Outcome;
use ringfence_backend::iommu::events::{Event, Record};
use serde_json::json;

use super::job::{Job, Target};
use super::watch::{Watched, watch};
use crate::api::client::{self, Stream};
use crate::api::{self, TenantStatus};
use crate::cli::output::{Output, mebibytes, percent, plain, table};
use crate::process::TenantName;
use crate::process::outcome::Ending;

const LONGEST_BEFORE: Duration = Duration::from_secs(5);
/// The event is there already, unless later ones have pushed it out.
const EVENT_PATIENCE: Duration = Duration::from_secs(5);
const GLANCE: Duration = Duration::from_millis(200);

type Figure = (&'static str, fn(&Watched) -> String);

fn rate(watched: &Watched, count: f64) -> String {
    format!("{:.0}", watched.per_second(count))
}

const FIGURES: [Figure; 8] = [
    ("policy", |it| it.policy.to_string()),
    ("traffic/s", |it| mebibytes(it.per_second(it.load.bytes()) as u64)),
    ("maps/s", |it| rate(it, it.load.maps())),
    ("reuse", |it| percent(it.load.reuses, it.load.maps() as u64)),
    ("exits/s", |it| rate(it, it.load.exits as f64)),
    ("evictions/s", |it| {
        rate(it, it.load.evictions_at_cap as f64 + it.load.evictions_when_idle as f64)
    }),
    ("copied/s", |it| mebibytes(it.per_second(it.load.bytes_copied as f64) as u64)),
    ("modelled cycles/map", |it| format!("{:.0}", it.cost.total() / it.load.maps().max(1.0))),
];

/// Returns the policy that it has then.
async fn await_end(name: &TenantName) -> anyhow::Result<String> {
    loop {
        let status: TenantStatus = client::get(name, api::STATUS, client::PATIENCE).await?;
        let Some(trial) = status.trial else { return Ok(status.protection.requested_policy) };
        if let Some(failure) = trial.failure {
            anyhow::bail!(
                "{name} cannot go back to {} yet, and keeps trying: {failure}",
                trial.back_to
            );
        }
        tokio::time::sleep(GLANCE).await;
    }
}

/// The pause of the first switch that was done after this time.
async fn pause_after(name: &TenantName, start: SystemTime) -> anyhow::Result<u64> {
    let mut events = Stream::open(name, api::EVENTS).await?;
    let start_ms = start.duration_since(SystemTime::UNIX_EPOCH)?.as_millis() as u64;
    let pause_in = |record: Record| match record.event {
        Event::SwitchEnded { outcome: Outcome::Done { pause_ms, .. }, .. } => {
            (record.time_ms >= start_ms).then_some(pause_ms)
        }
        _ => None,
    };
    let found = tokio::time::timeout(EVENT_PATIENCE, events.find(pause_in)).await?;
    found?.context("it has ended")
}

pub async fn run(
    job: Job,
    name: &TenantName,
    time: Duration,
    output: Output,
) -> anyhow::Result<Ending> {
    let forecast = Job { dry_run: true, ..job.clone() }.run(Target::Tenant(name.clone())).await;
    if !output.json && forecast.outcome == Some(Ending::Done) {
        output.line(&(), || forecast.text())?;
    }
    let before = watch(name, time.min(LONGEST_BEFORE)).await?;
    let report = job.run(Target::Tenant(name.clone())).await;
    if let Some(ending) = report.outcome.filter(|ending| *ending != Ending::Done) {
        output.print(&[&report], || report.text())?;
        return Ok(ending);
    }
    if !output.json {
        output.line(&(), || report.text())?;
    }
    // Caches fill first, and the last reading has to come ahead of the way back.
    tokio::time::sleep(time / 4).await;
    let under_way = SystemTime::now();
    let after = watch(name, time / 2).await?;
    let now = await_end(name).await?;
    let row = |(label, figure): &Figure| vec![label.to_string(), figure(&before), figure(&after)];
    let rows = [["", "BEFORE", "AFTER"].map(String::from).into()]
        .into_iter()
        .chain(FIGURES.iter().map(row));
    let pause_ms = pause_after(name, under_way).await.ok();
    let result = json!({
        "tenant": name.to_string(),
        "before": before,
        "after": after,
        "back_to": now,
        "way_back": report.way_back,
        "pause_back_ms": pause_ms,
    });
    let pause = pause_ms.map(super::job::pause_in_words).unwrap_or_default();
    output.print(&result, || {
        format!("{}\n{name} is back under {}{pause}", table(rows), plain(&now))
    })?;
    Ok(Ending::Done)
}
