//! `ringfence policy advise`.

use std::time::Duration;

use clap::Args;
use ringfence_backend::iommu::Outcome;
use ringfence_policies::{Copies, Policy};
use serde::Serialize;

use super::watch::{Watched, as_text, watch};
use crate::api::{DeviceCopying, SetPolicy, client};
use crate::cli::output::{Output, heading, plain, table};
use crate::process::TenantName;
use crate::process::outcome::Ending;

const FEWEST_MAPS: f64 = 100.0;
/// The model cannot tell closer costs apart.
const CLEARLY_LESS: f64 = 0.9;
/// A smaller part of the cost is not worth naming.
const NOTABLE: f64 = 0.1;
const COPY_ALL_NEEDS: &str = "right only for drivers that work under swiotlb=force";

/// Watch a tenant's load, and say what protection costs it, why, and what would cost less
///
/// The counts are the tenant's. The costs are those counts at the prices of a model, and for other policies estimates.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence policy advise t1 --for 30s")]
pub struct Advise {
    name: TenantName,
    /// How long to watch
    #[arg(long = "for", value_name = "TIME", default_value = "5s", value_parser = crate::config::values::span)]
    time: Duration,
}

#[derive(Serialize)]
struct Choice {
    #[serde(serialize_with = "as_text")]
    policy: Policy,
    /// The cycles for the whole load.
    cycles: f64,
    /// What the present policy stops, and this one does not.
    gives_up: Vec<&'static str>,
    /// Why the tenant cannot switch to it.
    refusal: Option<String>,
}

#[derive(Serialize)]
struct Advice {
    tenant: String,
    #[serde(flatten)]
    now: Watched,
    causes: Vec<String>,
    /// The cheapest first. The present policy is among them.
    ranking: Vec<Choice>,
    /// The cheapest that gives up nothing, if that is clearly cheaper than the present one.
    /// It never adds `copy=all`, for which only the operator can vouch.
    advised: Option<String>,
}

fn causes(now: &Watched) -> Vec<String> {
    let (Watched { load, cost, .. }, rate) = (now, |count: u64| now.per_second(count as f64));
    let per_mebibyte = (now.mebibytes() >= 1.0)
        .then(|| format!(", or {:.0} for each MiB", load.exits as f64 / now.mebibytes()));
    let mut parts = [
        (
            cost.exits,
            format!("{:.0} exits a second{}", rate(load.exits), per_mebibyte.unwrap_or_default()),
        ),
        (
            cost.host_mappings,
            format!(
                "the host maps and unmaps, because {:.0}% of the maps find nothing to reuse",
                100.0 * load.misses()
            ),
        ),
        (
            cost.copies,
            format!("{:.1} MiB a second are copied", rate(load.bytes_copied) / f64::from(1 << 20)),
        ),
        (
            cost.bookkeeping,
            format!("keeping track of {:.0} buffers a second", now.per_second(load.maps())),
        ),
    ];
    parts.sort_by(|left, right| right.0.total_cmp(&left.0));
    let notable = parts.into_iter().filter(|(cycles, _)| *cycles >= NOTABLE * cost.total());
    let mut causes = Vec::from_iter(
        notable.map(|(cycles, what)| format!("{:.0}%: {what}", 100.0 * cycles / cost.total())),
    );
    for (count, why) in [
        (load.evictions_at_cap, "the pages in use outnumber cap="),
        (load.evictions_when_idle, "pages come back later than idle="),
    ] {
        causes
            .extend((count > 0).then(|| format!("{why}: {:.0} are evicted a second", rate(count))));
    }
    if cost.exits >= NOTABLE * cost.total() && now.policy.can_copy_more() {
        causes.extend(now.in_place.iter().map(|DeviceCopying { host_address, driver, copying }| {
            let (maps, reason) = (rate(copying.maps_in_place), &copying.reason);
            plain(&format!(
                "{host_address} ({driver}) pays exits to map {maps:.0} buffers a second in place, because {reason}; copy=all would copy them, and is {COPY_ALL_NEEDS}"
            ))
        }));
    }
    causes
}

async fn choice(name: &TenantName, now: &Watched, policy: Policy) -> anyhow::Result<Choice> {
    let wish =
        SetPolicy { policy: policy.to_string(), dry_run: true, timeout_ms: None, for_ms: None };
    let lost = now.policy.loses_for(&policy, now.setting.uncopied);
    Ok(Choice {
        cycles: policy.expected_cost(&now.load, &now.policy, now.setting).total(),
        gives_up: lost.into_iter().map(|hazard| hazard.name()).collect(),
        refusal: match client::set_policy(name, &wish).await?.outcome {
            Outcome::Done { .. } => None,
            Outcome::Refused { reason } | Outcome::TimedOut { reason } => Some(reason),
        },
        policy,
    })
}

impl Advice {
    fn text(&self) -> String {
        let Self { tenant, now, .. } = self;
        let millions = |cycles| format!("{:.2}", now.per_second(cycles) / 1e6);
        let row = |it: &Choice| {
            let note = match (&it.refusal, &it.gives_up[..]) {
                _ if it.policy == now.policy => "(in force)".into(),
                (Some(refusal), _) => format!("(not usable: {refusal})"),
                (None, []) if it.policy.settings.copy == Copies::All => {
                    format!("nothing, but it is {COPY_ALL_NEEDS}")
                }
                (None, []) => "nothing".into(),
                (None, lost) => lost.join(", "),
            };
            vec![
                it.policy.to_string(),
                millions(it.cycles),
                format!("{:.2}", it.cycles / now.cost.total()),
                note,
            ]
        };
        let rows = [heading(&["policy", "Mcycles/s", "times now", "would no longer stop"])]
            .into_iter()
            .chain(self.ranking.iter().map(row));
        let verdict = match &self.advised {
            Some(policy) => format!(
                "{policy} would cost less, and stop as much. Try it:\n  ringfence policy set {tenant} {policy} --for 60s"
            ),
            None => {
                format!("Keep {}: nothing that stops as much would cost clearly less.", now.policy)
            }
        };
        format!(
            "{tenant} moves {:.1} MiB a second. By the model, {} costs it {} million cycles a second:\n  {}\n\n{}\n\n{verdict}",
            now.per_second(now.mebibytes()),
            now.policy,
            millions(now.cost.total()),
            self.causes.join("\n  "),
            table(rows)
        )
    }
}

impl Advise {
    pub async fn execute(self, output: Output) -> anyhow::Result<()> {
        let (name, now) = (&self.name, watch(&self.name, self.time).await?);
        if now.load.maps() < FEWEST_MAPS {
            return Err(Ending::Refused.because(format!(
                "{name} has mapped too few buffers to judge by; run this under its usual load"
            )));
        }
        let present = Choice {
            policy: now.policy.clone(),
            cycles: now.cost.total(),
            gives_up: Vec::new(),
            refusal: None,
        };
        let mut ranking = vec![present];
        for policy in now.policy.alternatives(&now.load) {
            ranking.push(choice(name, &now, policy).await?);
        }
        ranking.sort_by(|left, right| left.cycles.total_cmp(&right.cycles));
        let is_better = |it: &&Choice| {
            it.refusal.is_none()
                && it.gives_up.is_empty()
                && (it.policy.settings.copy == Copies::Known
                    || now.policy.settings.copy == Copies::All)
                && it.cycles < CLEARLY_LESS * now.cost.total()
        };
        let advised = ranking.iter().find(is_better).map(|it| it.policy.to_string());
        let advice =
            Advice { tenant: name.to_string(), causes: causes(&now), now, ranking, advised };
        Ok(output.print(&advice, || advice.text())?)
    }
}
