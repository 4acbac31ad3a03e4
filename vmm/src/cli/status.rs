//! `ringfence status`.

use clap::Args;
use ringfence_backend::iommu::Figures;
use ringfence_backend::iommu::status::{Dma, GuestCounters, LimitsStatus, Protection, Trapped};
use ringfence_policies::options::format_size;
use ringfence_policies::{PAGE_SIZE, Policy};

use serde_json::json;

use super::output::{Output, count_or_unknown, mebibytes, percent, table};
use super::{copying, nics};
use crate::api::{self, TenantStatus, client};
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};
use crate::tenant::last_words;

/// Show a tenant's policy, and what it pins, exposes and costs
///
/// For a tenant that has ended, the command shows how it did, and exits with 1.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence status t1 --json")]
pub struct Status {
    name: TenantName,
}

impl Status {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let answer =
            threads::runtime()?.block_on(client::get(&self.name, api::STATUS, client::PATIENCE));
        let status = client::or_after_end(&self.name, answer, last_words::status_of)?;
        let row = |(label, value): (&str, _)| vec![label.into(), value];
        let (mut json, ending) =
            (json!(status), status.ended.as_ref().map_or(Ending::Done, |_| Ending::Failed));
        // Programs take this command's failure to mean that the tenant does not run.
        if ending != Ending::Done {
            (json["outcome"], json["reason"]) =
                (json!(ending), json!(format!("{} has ended", self.name)));
        }
        output.print(&json, || table(rows(&status).into_iter().map(row)))?;
        Ok(ending)
    }
}

fn reuse(guest: &GuestCounters) -> String {
    let (maps, reuses) = (guest.maps, guest.reuses);
    format!(
        "{} of {} maps (to the device {}, from it {}, both ways {})",
        percent(reuses.total(), maps.total()),
        maps.total(),
        percent(reuses.to_device, maps.to_device),
        percent(reuses.from_device, maps.from_device),
        percent(reuses.both_ways, maps.both_ways),
    )
}

fn reachable(protection: &Protection) -> String {
    let bytes = mebibytes(protection.reachable_bytes);
    let policy = protection.policy_in_force.as_ref().and_then(|it| it.parse::<Policy>().ok());
    let copies = policy.is_some_and(|policy| policy.definition.copies());
    match (protection.granule_bytes, copies) {
        (..=PAGE_SIZE, _) => bytes,
        (granule, true) => {
            format!("{bytes}, in pools of {} that hold only copies", format_size(granule))
        }
        (granule, false) => {
            format!("{bytes}: each buffer exposes the whole {} around it", format_size(granule))
        }
    }
}

/// The pinned memory, as a part of the limit that binds, or else of all RAM.
fn pinned(status: &TenantStatus) -> String {
    let Protection { pinned_bytes, pin_limit_bytes, pin_limit_by, .. } = status.protection;
    let limit = pin_limit_bytes.zip(pin_limit_by);
    let most = match limit
        .filter(|(bytes, _)| status.memory_bytes == 0 || *bytes <= status.memory_bytes)
    {
        Some((bytes, by)) => format!("{} ({by})", mebibytes(bytes)),
        None => mebibytes(status.memory_bytes),
    };
    format!("{} of {most}", mebibytes(pinned_bytes))
}

fn memory_rows(status: &TenantStatus) -> Vec<(&'static str, String)> {
    let mut rows = Vec::from_iter(status.host_memory.map(|it| {
        let [resident, swapped, returned] =
            [it.resident_bytes, it.swapped_bytes, it.returned_bytes].map(mebibytes);
        (
            "memory",
            format!("{resident} resident, {swapped} swapped, {returned} returned or never touched"),
        )
    }));
    if let Some(balloon) = &status.protection.balloon {
        let [held, wanted] = [balloon.held_bytes, balloon.wanted_bytes].map(mebibytes);
        let reports = if balloon.reporting { "; the guest reports its free pages" } else { "" };
        rows.push(("balloon", format!("{held} of {wanted}{reports}")));
        rows.extend(balloon.reason.clone().map(|reason| ("  but", reason)));
    }
    rows.push(("pinned", pinned(status)));
    rows.push((
        "  frames",
        format!("{} of 2 MiB have a pinned page", status.protection.pinned_frames),
    ));
    rows
}

fn limits(limits: &LimitsStatus) -> impl Iterator<Item = (&'static str, String)> {
    let lines = [
        limits.max_pinned_bytes.map(|bytes| format!("max_pinned = {}", format_size(bytes))),
        limits.on_fault.as_ref().map(|least| format!("on_fault = {least}")),
        limits.policies.as_ref().map(|names| format!("policies = {}", names.join(", "))),
    ];
    lines.into_iter().flatten().map(|line| ("limit", line))
}

fn figures(it: &Figures) -> String {
    format!(
        "{} exits, {} ioctls, {} maps ({} reused), evictions {} at the cap and {} when idle, {} copied",
        it.exits,
        it.ioctls,
        it.maps,
        percent(it.reuses, it.maps),
        it.evictions_at_cap,
        it.evictions_when_idle,
        mebibytes(it.bytes_copied)
    )
}

fn versions(status: &TenantStatus) -> String {
    let parts = [
        ("ringfence", &status.version),
        ("frontend", &status.protection.frontend_version),
        ("cloud-hypervisor", &status.vmm_version),
    ];
    Vec::from_iter(
        parts.iter().filter_map(|(part, version)| Some(format!("{part} {}", version.as_ref()?))),
    )
    .join(", ")
}

fn numa_rows(status: &TenantStatus) -> Vec<(&'static str, String)> {
    let Some(numa) = &status.numa else { return Vec::new() };
    let ram =
        numa.ram_percent.iter().map(|(node, percent)| format!("{percent}% of RAM on node {node}"));
    let vcpus = numa.vcpu_nodes.iter().map(|node| format!("vCPUs on node {node}"));
    let mut rows = vec![("numa", Vec::from_iter(ram.chain(vcpus)).join(", "))];
    for device in
        status.protection.devices.iter().filter(|it| numa.remote_devices.contains(&it.host_address))
    {
        let (address, node) = (&device.host_address, device.numa_node.unwrap_or_default());
        rows.push(("wrong node", format!("{address} is on node {node}; numa = \"auto\" keeps a tenant on its first device's node")));
    }
    rows
}

/// What is about the guest, and not about its protection.
fn life_rows(status: &TenantStatus) -> Vec<(&'static str, String)> {
    let life = &status.life;
    let mut rows = vec![
        ("tenant", format!("{} (process {}, {} engine)", status.name, status.pid, status.engine)),
        (
            "guest",
            format!(
                "{} (boots: {}, crashes: {})",
                life.guest_state.name(),
                life.boots,
                life.crashes
            ),
        ),
    ];
    rows.extend(status.ended.iter().map(|it| {
        (
            "ended",
            format!(
                "with {}{}",
                it.exit_code,
                it.reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"))
            ),
        )
    }));
    rows.push(("versions", versions(status)));
    rows.extend(status.needs_restart.iter().map(|program| {
        (
            "  but",
            format!("{program} has been upgraded since the launch; restart the tenant to use it"),
        )
    }));
    rows.extend(
        life.crash
            .iter()
            .map(|reason| ("crash", format!("{reason}; see `ringfence logs {}`", status.name))),
    );
    rows.extend(status.stopping.then(|| ("stopping", "the guest is asked to power off".into())));
    rows.extend(status.full_disks.iter().map(|disk| {
        ("disk full", format!("{disk}: the guest waits until the host has room for it"))
    }));
    rows.extend(status.serial_pty.iter().map(|path| ("serial", path.display().to_string())));
    if let lost @ ((1.., _) | (_, 1..)) = (status.dropped_log_lines, status.dropped_console_bytes) {
        rows.push((
            "dropped",
            format!(
                "{} lines of the log and {} bytes of the console, which nobody read",
                lost.0, lost.1
            ),
        ));
    }
    rows.extend(status.labels.iter().map(|(key, value)| ("label", format!("{key}={value}"))));
    rows
}

fn rows(status: &TenantStatus) -> Vec<(&'static str, String)> {
    let (protection, host) = (&status.protection, &status.protection.host);
    let mut rows = life_rows(status);
    rows.push(("requested", protection.requested_policy.clone()));
    if status.ended.is_some() {
        rows.push(("faults", count_or_unknown(protection.faults)));
        return rows;
    }
    rows.push((
        "in force",
        protection.policy_in_force.clone().unwrap_or("none: DMA is blocked".into()),
    ));
    rows.extend(status.trial.iter().map(|it| match &it.failure {
        None => ("trial", format!("back to {} in {} s", it.back_to, it.left_ms.div_ceil(1000))),
        Some(failure) => {
            ("trial", format!("over, but it cannot go back to {} yet: {failure}", it.back_to))
        }
    }));
    rows.extend(protection.reason.clone().map(|reason| ("because", reason)));
    rows.extend(protection.switching.iter().map(|it| {
        ("switching", format!("from {} to {}; count only on what both stop", it.from, it.to))
    }));
    rows.extend(protection.draining.map(|left| ("draining", format!("{left} buffers are left"))));
    rows.extend(protection.busy.then(|| {
        ("busy", "the host is pinning or unpinning; the figures are from before that".into())
    }));
    rows.extend(limits(&protection.limits));
    for device in &protection.devices {
        let dma = match device.dma {
            Dma::Blocked => "DMA is blocked",
            Dma::Quarantined => "quarantined after a fault; set the policy again to lift that",
            Dma::AllRam => "reaches all RAM",
            _ if device.trapped == Some(Trapped::Registers) => "gets only checked descriptors",
            _ => "reaches what the guest maps",
        };
        let (outside, inside) = (&device.host_address, &device.guest_address);
        let through = &device.host_iommu;
        let trapped = match device.trapped {
            Some(Trapped::Doorbells | Trapped::ReceiveDoorbells) => ", by its next doorbell",
            _ => "",
        };
        rows.push((
            "device",
            format!("{outside} ({through}), in the guest {inside}: {dma}{trapped}"),
        ));
        rows.extend(device.driver.clone().map(|driver| ("  driver", driver)));
        rows.extend(device.copying.iter().flat_map(copying::rows));
        rows.extend(nics::status_rows(status, device));
        if device.kept_in_place > 0 && protection.draining.is_none() {
            let count = device.kept_in_place;
            rows.push(("kept", format!("{count} earlier buffers in place, with their pages")));
        }
        if device.missing_vectors > 0 {
            let count = device.missing_vectors;
            rows.push(("  vectors", format!("{count} do not fire, because the host has no more; give the device fewer queues")));
        }
        if !device.stopped_queues.is_empty() {
            let queues = device.stopped_queues.join(", ");
            rows.push(("stopped", format!("{queues}, until the driver resets the device")));
        }
    }
    rows.extend(numa_rows(status));
    rows.extend(memory_rows(status));
    rows.extend([
        ("reachable", reachable(protection)),
        ("mappings", protection.host_mappings.to_string()),
        ("faults", count_or_unknown(protection.faults)),
        (
            "page tables",
            format!(
                "up to {} of {}",
                mebibytes(protection.page_table_bytes),
                mebibytes(protection.page_table_limit_bytes)
            ),
        ),
        ("last second", figures(&status.per_second)),
        (
            "this policy",
            format!(
                "in {} s: {}",
                protection.since_switch.milliseconds / 1000,
                figures(&protection.since_switch)
            ),
        ),
        ("since launch", String::new()),
        (
            "  requests",
            format!("{} in {} kicks, {} refused", host.requests, host.exits, host.refused),
        ),
        ("  ioctls", format!("{} to map, {} to unmap", host.map_ioctls, host.unmap_ioctls)),
    ]);
    rows.extend(
        protection
            .limits_hit
            .iter()
            .map(|(limit, count)| ("  limit hit", format!("{limit}, by {count} maps"))),
    );
    if host.leaked_buffers > 0 {
        rows.push(("  leaked", format!("{} buffers, by unbound drivers", host.leaked_buffers)));
    }
    if host.register_exits > 0 {
        rows.push(("  trapped", format!("{} ({} doorbells)", host.register_exits, host.doorbells)));
    }
    if host.descriptors + host.rejected > 0 {
        rows.push((
            "  checked",
            format!("{} passed, {} rejected", host.descriptors, host.rejected),
        ));
    }
    rows.extend(
        protection.rejections.iter().map(|rejection| ("  rejected", rejection.to_string())),
    );
    if let Some(guest) = &protection.guest {
        rows.push(("  reuse", reuse(guest)));
        rows.extend(
            (guest.in_place > 0)
                .then(|| ("  in place", format!("{} of those maps", guest.in_place))),
        );
        rows.push(("  flushes", format!("{} (of {} mappings)", guest.flushes, guest.flushed)));
        rows.push(("  evictions", guest.evictions.to_string()));
    }
    rows
}
