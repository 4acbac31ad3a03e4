//! `ringfence host`.

use std::ffi::OsString;

use clap::{Args, Subcommand};

use super::exporter::relay;
use super::kata::Kata;
use super::output::{Output, table};
use super::probe::Probe;
use crate::config::HostConfig;
use crate::engines::cloud_hypervisor::foreign;
use crate::host::checks::{self, Check, Verdict};
use crate::host::device::Device;
use crate::host::fault_reader;
use crate::process::line_queue::LineQueue;
use crate::process::outcome::Ending;
use crate::process::{TenantName, logging, systemd, threads};

/// Check, measure or prepare the host, or run one of its services
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence host check")]
pub struct Host {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Test what a tenant of this user needs, and print the fix for what is missing
    #[command(after_help = "Example:\n  ringfence host check 03:00.0")]
    Check {
        /// PCI addresses or interface names [default: every device on vfio-pci]
        devices: Vec<String>,
    },
    /// Measure what each page size costs, for choosing a granule
    Probe(Probe),
    /// Read DMA faults from the kernel's log, for tenants that may not
    #[command(after_help = "Example:\n  ringfence host faults --group kvm")]
    Faults {
        /// The group whose tenants may listen [default: this process's]
        #[arg(long, value_parser = group_id)]
        group: Option<u32>,
    },
    /// Read the tenants' figures, for an exporter that may not use their sockets
    #[command(
        after_help = "Example:\n  RINGFENCE_METRICS_SOCKET=/run/ringfence-metrics/socket ringfence host metrics"
    )]
    Metrics,
    Kata(Kata),
    /// Run cloud-hypervisor as the user of a `ringfence serve --own-user`, with that tenant's devices
    #[command(
        after_help = "Example:\n  ringfence host run-vmm t1 -- --kernel vmlinux --memory size=1G,shared=on"
    )]
    RunVmm {
        name: TenantName,
        /// cloud-hypervisor's. The user gets access to the files that they name
        #[arg(last = true)]
        flags: Vec<OsString>,
    },
}

fn group_id(name: &str) -> Result<u32, String> {
    let named =
        || nix::unistd::Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    name.parse().ok().or_else(named).ok_or("there is no such group".into())
}

fn rows(check: &Check) -> Vec<Vec<String>> {
    let verdict = match check.verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failed => "FAILED",
    };
    let fix = check.fix.iter().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]);
    [vec![verdict.into(), check.check.clone(), check.found.clone()]]
        .into_iter()
        .chain(fix)
        .collect()
}

fn check(named: &[String], output: Output) -> anyhow::Result<Ending> {
    let devices = match named {
        [] => Device::all().into_iter().filter(Device::is_on_vfio).collect(),
        _ => named.iter().map(|text| Device::find(text)).collect::<Result<Vec<_>, _>>()?,
    };
    let checks = checks::run(&devices, HostConfig::load()?.allowed);
    output.print(&checks, || table(checks.iter().flat_map(rows)))?;
    let is_fit = checks.iter().all(|check| check.verdict != Verdict::Failed);
    Ok(if is_fit { Ending::Done } else { Ending::Refused })
}

impl Host {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        match self.command {
            Command::Check { devices } => check(&devices, output),
            Command::Probe(probe) => probe.execute(output),
            Command::Metrics => threads::runtime()?.block_on(relay::run()),
            Command::Kata(kata) => kata.execute(output),
            Command::RunVmm { name, flags } => {
                foreign::become_vmm(&name, &flags).map(|never| match never {})
            }
            Command::Faults { group } => {
                // Tenants need it more than whoever reads this output.
                logging::stop_waiting()?;
                let lines = LineQueue::start(std::io::stdout())?;
                let show = |fault: &_| {
                    let line = output.as_line(fault, || format!("the IOMMU blocked {fault}"));
                    line.into_iter().for_each(|line| lines.push(line.into()));
                };
                threads::runtime()?.block_on(fault_reader::run(group, systemd::say_ready, show))?;
                Ok(Ending::Done)
            }
        }
    }
}
