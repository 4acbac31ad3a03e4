//! `ringfence policy`.

use clap::{Args, Subcommand};
use ringfence_policies::{Definition, Key, POLICIES};
use serde_json::{Map, Value, json};

use super::copying;
use super::output::{Output, heading, plain, table};
use crate::api::{self, DeviceCopying, Usability, client};
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};

mod advise;
mod job;
mod pods;
mod set;
mod trial;
mod watch;

pub use set::timeout;

/// See what the policies do, and switch running tenants between them
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence policy set t1 shared,invalidation=strict")]
pub struct Policy {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Set(set::Set),
    Advise(advise::Advise),
    /// List the policies, with what each stops and costs
    #[command(after_help = "Example:\n  ringfence policy list --json")]
    List,
    /// Say which policies a tenant can switch to, what its guest would notice, why not to the rest, and what bounce copies for each device
    #[command(after_help = "Example:\n  ringfence policy explain t1")]
    Explain {
        name: TenantName,
    },
}

fn stops(definition: &Definition) -> Vec<&'static str> {
    definition.stops.iter().map(|fault| fault.name()).collect()
}

/// Each policy's keys, with their defaults.
pub fn keys() -> String {
    let row = |it: &&Definition| {
        let default = |key: &Key| {
            format!("{}={}", key.name(), it.defaults().get(*key).unwrap_or("(none)".into()))
        };
        vec![it.name.into(), Vec::from_iter(it.keys.iter().map(default)).join(" ")]
    };
    table(
        [heading(&["policy", "keys, with their defaults"])]
            .into_iter()
            .chain(POLICIES.iter().map(row)),
    )
}

fn list(output: Output) -> std::io::Result<()> {
    let describe = |it: &&Definition| {
        let keys = it.keys.iter().map(|key| (key.name().into(), json!(it.defaults().get(*key))));
        json!({ "policy": it.name, "stops": stops(it), "pins": it.pins, "exits": it.exits, "keys": Map::from_iter(keys) })
    };
    let row = |it: &&Definition| {
        let stops = if it.stops.is_empty() { "nothing".into() } else { stops(it).join(", ") };
        vec![it.name.into(), stops, it.pins.into(), it.exits.into()]
    };
    let head = heading(&["policy", "stops inside the guest", "pins", "exits once warm"]);
    output.print(&POLICIES.iter().map(describe).collect::<Value>(), || {
        format!("{}\n\n{}", table([head].into_iter().chain(POLICIES.iter().map(row))), keys())
    })
}

fn explain(name: &TenantName, output: Output) -> anyhow::Result<()> {
    let policies: Vec<Usability> =
        threads::runtime()?.block_on(client::get(name, api::POLICIES, client::PATIENCE))?;
    let row = |it: &Usability| {
        let yes = it.switch.map_or("yes".into(), |way| format!("yes, {}", job::in_words(way)));
        vec![it.policy.clone(), it.reason.as_ref().map_or(yes, |reason| format!("no: {reason}"))]
    };
    let of_device = |policy: &str, it: &DeviceCopying| {
        let rows = copying::rows(&it.copying).map(|(label, text)| vec![label.into(), text]);
        let driver = plain(&it.driver);
        format!("\n\nUnder {policy}, for {} ({driver}):\n{}", it.host_address, table(rows))
    };
    Ok(output.print(&policies, || {
        let all =
            table([heading(&["policy", "usable"])].into_iter().chain(policies.iter().map(row)));
        let devices = policies
            .iter()
            .flat_map(|it| it.devices.iter().map(|device| of_device(&it.policy, device)));
        all + &String::from_iter(devices)
    })?)
}

impl Policy {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        match self.command {
            Command::Set(set) => return threads::runtime()?.block_on(set.execute(output)),
            Command::Advise(it) => threads::runtime()?.block_on(it.execute(output))?,
            Command::List => list(output)?,
            Command::Explain { name } => explain(&name, output)?,
        }
        Ok(Ending::Done)
    }
}
