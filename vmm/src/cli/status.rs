//! `ringfence status`.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Args;
use ringfence_backend::iommu::status::{Dma, GuestCounters, Trapped};

use crate::control::{self, TenantName, TenantStatus};

/// Show a tenant's policy, and what it pins, exposes and costs
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence status t1 --json")]
pub struct Status {
    name: TenantName,
    /// Print JSON, with every counter
    #[arg(long)]
    json: bool,
}

impl Status {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let status = control::status(&self.name)?;
        let mut out = io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&status)?)?;
        } else {
            for (label, value) in rows(&status) {
                writeln!(out, "{label:<11}{value}")?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn reuse(guest: &GuestCounters) -> String {
    let share = |part: u64, whole: u64| match whole {
        0 => "-".into(),
        _ => format!("{:.2}%", 100.0 * part as f64 / whole as f64),
    };
    let (maps, reuses) = (guest.maps, guest.reuses);
    format!(
        "{} of {} maps (to the device {}, from it {}, both ways {})",
        share(reuses.total(), maps.total()),
        maps.total(),
        share(reuses.to_device, maps.to_device),
        share(reuses.from_device, maps.from_device),
        share(reuses.both_ways, maps.both_ways),
    )
}

fn rows(status: &TenantStatus) -> Vec<(&'static str, String)> {
    let (protection, host) = (&status.protection, &status.protection.host);
    let memory = mebibytes(status.memory_bytes);
    let mut rows = vec![
        ("tenant", format!("{} (process {}, {} engine)", status.name, status.pid, status.engine)),
        ("requested", protection.requested_policy.clone()),
        ("in force", protection.policy_in_force.clone().unwrap_or("none: DMA is blocked".into())),
    ];
    rows.extend(protection.reason.clone().map(|reason| ("because", reason)));
    for device in &protection.devices {
        let dma = match device.dma {
            Dma::Blocked => "DMA is blocked",
            Dma::AllRam => "reaches all RAM",
            _ if device.trapped == Some(Trapped::Registers) => "gets only checked descriptors",
            _ => "reaches what the guest maps",
        };
        let (outside, inside) = (&device.host_address, &device.guest_address);
        let trapped = match device.trapped {
            Some(Trapped::Doorbells | Trapped::ReceiveDoorbells) => ", by its next doorbell",
            _ => "",
        };
        rows.push(("device", format!("{outside}, in the guest {inside}: {dma}{trapped}")));
        if !device.stopped_queues.is_empty() {
            let queues = device.stopped_queues.join(", ");
            rows.push(("stopped", format!("{queues}, until the driver resets the device")));
        }
    }
    rows.extend([
        ("pinned", format!("{} of {memory}", mebibytes(protection.pinned_bytes))),
        ("reachable", mebibytes(protection.reachable_bytes)),
        ("mappings", protection.host_mappings.to_string()),
        ("exits", format!("{} ({} requests, {} refused)", host.exits, host.requests, host.refused)),
        ("ioctls", format!("{} to map, {} to unmap", host.map_ioctls, host.unmap_ioctls)),
    ]);
    if host.register_exits > 0 {
        rows.push(("trapped", format!("{} ({} doorbells)", host.register_exits, host.doorbells)));
    }
    if host.descriptors + host.rejected > 0 {
        rows.push(("checked", format!("{} passed, {} rejected", host.descriptors, host.rejected)));
    }
    rows.extend(protection.rejections.iter().map(|rejection| ("rejected", rejection.to_string())));
    if let Some(guest) = &protection.guest {
        rows.push(("reuse", reuse(guest)));
        rows.push(("flushes", format!("{} (of {} mappings)", guest.flushes, guest.flushed)));
        rows.push(("evictions", guest.evictions.to_string()));
    }
    rows
}
