//! The tenant's side of a snapshot: park, pause, send, and then go on or end, as the client says.

use std::io::{BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, anyhow, ensure};
use ringfence_backend::iommu::events::Event;
use serde::{Deserialize, Serialize};

use super::client::Client;
use super::stream::{Kind, Writer};
use super::{Frozen, Machine, Manifest};
use crate::config::{TenantSpec, tenant_file};
use crate::tenant::Tenant;
use crate::tenant::life::GuestState;
use crate::tenant::power::{check_state, comes_true};

/// A driver may wait for its link or its firmware.
const DRIVER_PATIENCE: Duration = Duration::from_secs(60);
const PAUSE_PATIENCE: Duration = Duration::from_secs(20);

/// The client sends one of these as a byte, once it has stored all. Without one, the guest goes on.
#[derive(Clone, Copy)]
pub enum Verdict {
    GoOn = 1,
    Stop = 2,
}

#[derive(Deserialize, Serialize)]
pub struct Report {
    /// How long the vCPUs stood still, and how long the devices' drivers were stopped.
    pub pause_ms: u64,
    pub outage_ms: u64,
    /// Why the guest, which goes on, lacks a device.
    pub failure: Option<String>,
}

/// The tenant as it would have to be launched now.
fn present_spec(tenant: &Tenant) -> anyhow::Result<TenantSpec> {
    let (mut spec, iommu) = (tenant.launched.clone(), tenant.engine.iommu());
    (spec.engine, spec.policy) = (Some(spec.engine_name()), Some(iommu.policy()));
    if let Some(balloon) = iommu.status().balloon {
        let written = spec.balloon.take().map(|it| it.written).unwrap_or_default();
        spec.balloon = Some(written.with("size", &balloon.wanted_bytes.to_string()).try_into()?);
    }
    spec.devices = tenant.engine.devices().unwrap_or(spec.devices);
    for device in &mut spec.devices {
        device.taking = tenant.takings.lock().get(&device.path).cloned().unwrap_or_default();
    }
    Ok(spec)
}

/// Returns the client's verdict, with the hold on the disks.
fn send(
    tenant: &Tenant,
    is_parked: bool,
    out: &mut Writer<impl Write>,
    mut client: Client,
) -> anyhow::Result<(bool, Box<dyn Send>)> {
    let (iommu, boots) = (tenant.engine.iommu(), tenant.life.status().boots);
    let go_on = || {
        ensure!(
            client.waits() && tenant.life.status().boots == boots,
            "the tenant is stopping, its guest has rebooted, or the client has gone"
        );
        Ok(())
    };
    ensure!(comes_true(PAUSE_PATIENCE, || tenant.life.is_still()), "its vCPUs have not stopped");
    iommu.seal()?;
    let spec = present_spec(tenant)?;
    let Frozen { layout, state, disks, hold } = tenant.engine.freeze(&go_on)?;
    let manifest = Manifest {
        tenant_file: tenant_file::render(&spec, &tenant.working_folder)?,
        labels: spec.labels.clone(),
        machine: Machine::of(&spec, tenant.engine.vcpus(), tenant.engine.memory_bytes()),
        had_own_user: spec.own_user,
        is_parked,
        devices: iommu.likenesses(),
        disks,
        layout,
    };
    out.json(Kind::Manifest, &manifest)?;
    out.ram(&iommu.ram(), go_on)?;
    go_on()?;
    out.json(Kind::State, &state)
        .and_then(|()| out.json(Kind::End, &()))
        .and_then(|()| out.flush())?;
    let mut verdict = [0];
    client.read_exact(&mut verdict).context("the client has not stored it")?;
    Ok((verdict == [Verdict::Stop as u8], hold))
}

fn park_and_send(
    tenant: &Tenant,
    out: &mut Writer<impl Write>,
    client: Client,
) -> anyhow::Result<(Report, bool)> {
    let _turn = tenant
        .switching
        .turn
        .try_lock()
        .context("a switch of policy or another snapshot is under way")?;
    check_state(tenant, tenant.life.status().guest_state == GuestState::Running)?;
    ensure!(
        tenant.switching.trial().is_none(),
        "its policy is on trial; wait for that, or set a policy"
    );
    ensure!(tenant.engine.full_disks().is_empty(), "its guest waits for room on a disk");
    tenant.engine.check_can_freeze()?;

    let (iommu, start) = (tenant.engine.iommu(), Instant::now());
    let _no_pause_or_reboot = tenant.snapshot_turn.lock();
    let is_parked = iommu.park(DRIVER_PATIENCE, || client.waits())?;
    tenant.life.set_saving(true);
    let paused_at = Instant::now();
    let sent = send(tenant, is_parked, out, client);
    let milliseconds = |since: Instant| since.elapsed().as_millis() as u64;
    let sent = match sent {
        Ok((true, hold)) => {
            // The disks have to stay as the snapshot has found them.
            std::mem::forget(hold);
            return Ok((
                Report {
                    pause_ms: milliseconds(paused_at),
                    outage_ms: milliseconds(start),
                    failure: None,
                },
                true,
            ));
        }
        other => other.map(drop),
    };
    iommu.unpark();
    tenant.life.set_saving(false);
    comes_true(PAUSE_PATIENCE, || !tenant.life.is_still());
    let pause_ms = milliseconds(paused_at);
    let failure = is_parked.then(|| note_wake(tenant)).flatten();
    sent.map(|()| {
        (
            Report {
                pause_ms,
                outage_ms: if is_parked { milliseconds(start) } else { 0 },
                failure,
            },
            false,
        )
    })
}

/// Returns why the guest's devices are not back.
fn note_wake(tenant: &Tenant) -> Option<String> {
    let failure = tenant.engine.iommu().await_wake(DRIVER_PATIENCE).err().map(|it| it.to_string());
    failure.iter().for_each(|failure| log::warn!("{failure}"));
    tenant.life.events.push(Event::Woken { reason: failure.clone() });
    failure
}

/// Tells the log and the events when a restored guest has its devices back.
pub fn watch_wake(tenant: Arc<Tenant>) -> io::Result<()> {
    let watch = move || {
        while tenant.life.status().boots == 0 {
            thread::sleep(Duration::from_millis(10));
        }
        note_wake(&tenant);
    };
    thread::Builder::new().name("waking".into()).spawn(watch).map(drop)
}

/// Blocks until the guest runs again, or has been told to end.
pub fn save(tenant: &Tenant, client: &UnixStream) -> anyhow::Result<()> {
    let client = Client::new(client, tenant)?;
    let mut out = Writer::new(BufWriter::new(client))?;
    let result = park_and_send(tenant, &mut out, client);
    let told = match &result {
        Ok((report, _)) => out.json(Kind::Report, report),
        Err(error) => out.json(Kind::Refusal, &format!("{error:#}")),
    };
    let told = told.and_then(|()| out.flush());
    if result.is_ok_and(|(_, stops)| stops) {
        tenant.end_saved("its guest is in a snapshot");
    }
    told.map_err(|error| anyhow!("a snapshot's client has gone: {error}"))
}
