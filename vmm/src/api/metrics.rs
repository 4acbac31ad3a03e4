//! Tenants' status in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use ringfence_backend::iommu::Figures;
use ringfence_backend::iommu::status::{DeviceStatus, Dma, Flow, Protection, Traffic};
use ringfence_policies::Copying;

use crate::api::{DeviceCopying, TenantStatus, client};
use crate::process::TenantName;
use crate::tenant::life::GuestState;

/// Each value with its labels, apart from the tenant's name.
type Samples = Vec<(Vec<(&'static str, String)>, u64)>;
type Metric = (&'static str, &'static str, fn(&TenantStatus, &Protection) -> Samples);

fn one(value: impl Into<Option<u64>>) -> Samples {
    value.into().map(|value| (Vec::new(), value)).into_iter().collect()
}

fn by(label: &'static str, values: &[(&str, u64)]) -> Samples {
    values.iter().map(|(name, value)| (vec![(label, name.to_string())], *value)).collect()
}

/// The samples of each device for which the policy in force copies, with its address and driver.
fn by_copying(protection: &Protection, samples: fn(&Copying) -> Samples) -> Samples {
    let devices = protection.devices.iter().cloned().filter_map(DeviceCopying::of);
    let labelled = devices.flat_map(|DeviceCopying { host_address, driver, copying }| {
        let device = [("device", host_address), ("driver", driver)];
        samples(&copying)
            .into_iter()
            .map(move |(labels, value)| ([&device[..], &labels].concat(), value))
    });
    labelled.collect()
}

/// One sample for each direction of each NIC whose traffic is known.
fn by_flow(protection: &Protection, count: fn(&Flow) -> u64) -> Samples {
    let known = protection.devices.iter().filter_map(|it| Some((&it.host_address, it.traffic?)));
    let samples = known.flat_map(|(address, Traffic { sent, received })| {
        [("transmit", sent), ("receive", received)].map(|(direction, flow)| {
            (vec![("device", address.clone()), ("direction", direction.into())], count(&flow))
        })
    });
    samples.collect()
}

fn by_device(protection: &Protection, value: impl Fn(&DeviceStatus) -> Option<u64>) -> Samples {
    let known = protection.devices.iter().filter_map(|it| Some((&*it.host_address, value(it)?)));
    by("device", &Vec::from_iter(known))
}

/// A name that ends in `_total` is a counter, and any other a gauge.
const METRICS: &[Metric] = &[
    (
        "tenant_info",
        "The engine, and the policies that are requested and in force.",
        |tenant, it| {
            let in_force = it.policy_in_force.clone().unwrap_or_default();
            vec![(
                vec![
                    ("engine", tenant.engine.clone()),
                    ("requested", it.requested_policy.clone()),
                    ("in_force", in_force),
                ],
                1,
            )]
        },
    ),
    ("tenant_label", "The tenant's labels.", |tenant, _| {
        tenant
            .labels
            .iter()
            .map(|(key, value)| (vec![("key", key.clone()), ("value", value.clone())], 1))
            .collect()
    }),
    ("guest_state", "Whether the guest is in this state.", |tenant, _| {
        by(
            "state",
            &GuestState::ALL.map(|(name, it)| (name, u64::from(it == tenant.life.guest_state))),
        )
    }),
    ("boots_total", "Boots of the guest.", |tenant, _| one(tenant.life.boots)),
    ("crashes_total", "Panics of the guest's kernel.", |tenant, _| one(tenant.life.crashes)),
    ("policy_as_requested", "Whether the requested policy is in force.", |_, it| {
        one(u64::from(it.policy_in_force.as_ref() == Some(&it.requested_policy)))
    }),
    ("switching", "Whether a switch of policy is under way.", |_, it| {
        one(u64::from(it.switching.is_some()))
    }),
    ("switches_total", "Switches of policy that were done.", |_, it| one(it.host.switches)),
    ("kept_in_place", "Buffers from an earlier policy that expose more than this one.", |_, it| {
        one(it.kept_in_place)
    }),
    ("leaked_buffers_total", "Buffers that unbound drivers left mapped.", |_, it| {
        one(it.host.leaked_buffers)
    }),
    ("memory_bytes", "The guest's RAM.", |tenant, _| one(tenant.memory_bytes)),
    ("resident_bytes", "What of it is in the host's memory.", |tenant, _| {
        one(tenant.host_memory.map(|it| it.resident_bytes))
    }),
    ("swapped_bytes", "What of it is in the host's swap.", |tenant, _| {
        one(tenant.host_memory.map(|it| it.swapped_bytes))
    }),
    ("returned_bytes", "What of it the guest has given back, or never touched.", |tenant, _| {
        one(tenant.host_memory.map(|it| it.returned_bytes))
    }),
    (
        "balloon_wanted_bytes",
        "What the guest is to do without. Absent without a balloon.",
        |_, it| one(it.balloon.as_ref().map(|it| it.wanted_bytes)),
    ),
    ("balloon_held_bytes", "What it says that it does without.", |_, it| {
        one(it.balloon.as_ref().map(|it| it.held_bytes))
    }),
    ("pinned_frames", "The guest's 2 MiB frames in which a page is pinned.", |_, it| {
        one(it.pinned_frames)
    }),
    (
        "pinned_bytes",
        "Pinned memory, as the memlock limit counts it.",
        |_, it| one(it.pinned_bytes),
    ),
    ("pin_limit_bytes", "The most that may be pinned. Absent without a limit.", |_, it| {
        one(it.pin_limit_bytes)
    }),
    ("reachable_bytes", "Guest RAM that some device can reach.", |_, it| one(it.reachable_bytes)),
    ("host_mappings", "Mappings in the host IOMMU.", |_, it| one(it.host_mappings)),
    (
        "page_table_bytes",
        "The most that the host IOMMU's page tables can have come to.",
        |_, it| one(it.page_table_bytes),
    ),
    ("page_table_limit_bytes", "Their bound.", |_, it| one(it.page_table_limit_bytes)),
    (
        "evictions_total",
        "Kept mappings that went to make room, and for their idle time.",
        |_, it| {
            let totals = Figures::totals(&it.host, it.guest.as_ref());
            by("cause", &[("cap", totals.evictions_at_cap), ("idle", totals.evictions_when_idle)])
        },
    ),
    (
        "copied_bytes_total",
        "Bytes that the frontend has copied or cleared for its devices.",
        |_, it| one(it.guest.as_ref().map(|guest| guest.bytes_copied)),
    ),
    (
        "buffers_copied",
        "1 if a device gets copies of this kind of buffer, and 0 if it goes in place.",
        |_, it| {
            by_copying(it, |Copying { copied, in_place, .. }| {
                let all = copied
                    .iter()
                    .map(|it| (it.name(), 1))
                    .chain(in_place.iter().map(|it| (it.name(), 0)));
                by("kind", &Vec::from_iter(all))
            })
        },
    ),
    ("in_place_info", "Why some of a device's buffers are not copied.", |_, it| {
        by_copying(it, |it| by("reason", &[(&it.reason, 1)]))
    }),
    (
        "in_place_maps_total",
        "Buffers that were mapped in place for a device's IOMMU group.",
        |_, it| by_copying(it, |it| one(it.maps_in_place)),
    ),
    ("dropped_log_lines_total", "Lines that a stuck reader of the log has lost.", |tenant, _| {
        one(tenant.dropped_log_lines)
    }),
    (
        "dropped_console_bytes_total",
        "Bytes that a stuck reader of a console has lost.",
        |tenant, _| one(tenant.dropped_console_bytes),
    ),
    ("exits_total", "Kicks of a request queue, and trapped register accesses.", |_, it| {
        by("kind", &[("request", it.host.exits), ("register", it.host.register_exits)])
    }),
    ("ioctls_total", "Calls to the host IOMMU.", |_, it| {
        by("kind", &[("map", it.host.map_ioctls), ("unmap", it.host.unmap_ioctls)])
    }),
    ("refused_requests_total", "Requests of the guest that failed.", |_, it| one(it.host.refused)),
    (
        "rejections_total",
        "Descriptors and register writes that validation kept from a NIC.",
        |_, it| one(it.host.rejected),
    ),
    ("guest_maps_total", "DMA API maps, as the frontend counts them.", |_, it| {
        one(it.guest.as_ref().map(|guest| guest.maps.total()))
    }),
    ("guest_reuses_total", "Those of them that needed nothing from the host.", |_, it| {
        one(it.guest.as_ref().map(|guest| guest.reuses.total()))
    }),
    ("guest_map_failures_total", "DMA API maps that failed.", |_, it| {
        one(it.guest.as_ref().map(|guest| guest.failures))
    }),
    ("limit_hits_total", "Maps that met a limit. Absent until one has.", |_, it| {
        by("limit", &Vec::from_iter(it.limits_hit.iter().map(|(name, count)| (&**name, *count))))
    }),
    ("full_disks", "Images that the guest cannot write until the host has room.", |tenant, _| {
        one(tenant.full_disks.len() as u64)
    }),
    ("faults_known", "Whether the tenant hears of faults.", |_, it| {
        one(u64::from(it.faults.is_some()))
    }),
    (
        "faults_total",
        "DMA that the host IOMMU blocked, as far as the kernel said. Absent while unknown.",
        |_, it| by_device(it, |device| device.faults),
    ),
    ("quarantined", "Whether a device has lost its DMA for a fault.", |_, it| {
        by_device(it, |device| Some((device.dma == Dma::Quarantined).into()))
    }),
    (
        "nic_packets_total",
        "A NIC's packets, as the guest's kernel counts them. Absent while unknown.",
        |_, it| by_flow(it, |flow| flow.packets),
    ),
    ("nic_bytes_total", "Their bytes.", |_, it| by_flow(it, |flow| flow.bytes)),
    ("nic_drops_total", "The packets that the NIC or the guest's kernel has dropped.", |_, it| {
        by_flow(it, |flow| flow.drops)
    }),
    (
        "device_in_user_space",
        "Whether a process of the guest has a device, whose packets nobody counts then.",
        |_, it| by_device(it, |device| Some(device.in_user_space.into())),
    ),
    (
        "device_on_remote_node",
        "Whether RAM or vCPUs are on another NUMA node than a device. Absent with one node.",
        |tenant, it| {
            by_device(it, |device| {
                Some(tenant.numa.as_ref()?.remote_devices.contains(&device.host_address).into())
            })
        },
    ),
    (
        "version_info",
        "The releases of ringfence, the frontend and cloud-hypervisor that the tenant runs.",
        |tenant, it| {
            let parts = [
                ("ringfence", &tenant.version),
                ("frontend", &it.frontend_version),
                ("vmm", &tenant.vmm_version),
            ];
            vec![(
                parts.map(|(part, version)| (part, version.clone().unwrap_or_default())).into(),
                1,
            )]
        },
    ),
    (
        "needs_restart",
        "Whether ringfence or cloud-hypervisor has been upgraded since the launch.",
        |tenant, _| one(u64::from(!tenant.needs_restart.is_empty())),
    ),
];

fn write_label(text: &mut String, label: &str, content: &str) {
    let escaped = content.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    text.extend([",", label, "=\"", &escaped, "\""]);
}

/// The labels that each of a tenant's series starts with.
fn identity(name: &TenantName, status: Option<&TenantStatus>) -> String {
    let mut text = format!("tenant=\"{name}\"");
    let label = |key| status?.labels.get(key);
    if let Some((namespace, pod)) = label("namespace").zip(label("pod")) {
        write_label(&mut text, "namespace", namespace);
        write_label(&mut text, "pod", pod);
    }
    text
}

fn family<'a>(
    text: &mut String,
    name: &str,
    help: &str,
    tenants: impl Iterator<Item = (&'a String, Samples)>,
) -> std::fmt::Result {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    writeln!(text, "# HELP ringfence_{name} {help}\n# TYPE ringfence_{name} {kind}")?;
    for (identity, samples) in tenants {
        for (labels, value) in samples {
            write!(text, "ringfence_{name}{{{identity}")?;
            labels.iter().for_each(|(label, content)| write_label(text, label, content));
            writeln!(text, "}} {value}")?;
        }
    }
    Ok(())
}

/// Asks the tenants, for one caller at a time. A tenant that hangs keeps the labels that it last had.
#[derive(Default)]
pub struct Survey(tokio::sync::Mutex<BTreeMap<TenantName, String>>);

impl Survey {
    pub async fn metrics(&self) -> anyhow::Result<String> {
        let mut identities = self.0.lock().await;
        let answers = client::survey(client::PATIENCE_AMONG_MANY).await?;
        let mut earlier = std::mem::take(&mut *identities);
        for (name, answer) in &answers {
            let kept = earlier.remove(name).filter(|_| answer.is_err());
            let identity = kept.unwrap_or_else(|| identity(name, answer.as_ref().ok()));
            identities.insert(name.clone(), identity);
        }
        let (mut text, all) =
            (String::new(), || answers.iter().map(|it| (&identities[&it.0], &it.1)));
        let up = all().map(|(identity, answer)| (identity, one(u64::from(answer.is_ok()))));
        family(&mut text, "tenant_up", "Whether the tenant answered.", up)?;
        for (name, help, samples) in METRICS {
            let running =
                all().filter_map(|(identity, answer)| Some((identity, answer.as_ref().ok()?)));
            let sampled = running.map(|(identity, it)| (identity, samples(it, &it.protection)));
            family(&mut text, name, help, sampled)?;
        }
        Ok(text)
    }
}
