//! The tenant's side of a snapshot: park, pause, write, and then go on or end.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use ringfence_backend::written::PageSet;

use super::stream::{Kind, Writer};
use super::{Frozen, Link, Manifest, Standstill};
use crate::host::disk::{Depth, GoOn};
use crate::process::outcome::Ending;
use crate::tenant::Tenant;

/// The client sends one of these as a byte, once it has stored all. Without one, the guest goes on.
#[derive(Clone, Copy)]
pub enum Verdict {
    GoOn = 1,
    Stop = 2,
}

fn write(
    standstill: &mut Standstill,
    out: &mut Writer<impl Write>,
    go_on: GoOn,
) -> anyhow::Result<Manifest> {
    standstill.park(go_on)?;
    let Frozen { layout, state } = standstill.freeze(&mut PageSet::default(), go_on)?;
    let (iommu, disks) =
        (standstill.tenant.engine.iommu(), standstill.stamp_disks(Depth::Whole, go_on)?);
    let manifest = standstill.manifest(layout, disks, &iommu.policy())?;
    out.json(Kind::Manifest, &manifest)?;
    out.ram(&iommu.ram(), go_on)?;
    go_on()?;
    out.json(Kind::State, &state).and_then(|()| out.tell(Kind::End, &()))?;
    Ok(manifest)
}

/// For a client of the API socket. The guest has to run, and is left paused. It wakes when it is resumed.
pub fn save_paused(tenant: &Tenant, out: &mut Writer<impl Write>) -> anyhow::Result<Manifest> {
    let mut standstill = Standstill::begin(tenant)?;
    let check = standstill.check();
    let written = write(&mut standstill, out, &check);
    standstill.thaw().and(written)
}

/// Blocks until the guest runs again, or has been told to end.
pub fn save(tenant: &Arc<Tenant>, client: UnixStream) -> anyhow::Result<()> {
    let mut client = Link::new(client)?;
    client.wait_only_while(tenant.is_not_stopping());
    let (mut out, gone) =
        (client.frames_out(), |error| anyhow!("a snapshot's client has gone: {error}"));
    let begun = Standstill::begin(tenant).and_then(|standstill| {
        ensure!(
            standstill.engine.clients_vm().is_none(),
            "its VM belongs to a client of the API socket; use vm.snapshot there"
        );
        Ok(standstill)
    });
    let mut standstill = match begun {
        Ok(standstill) => standstill,
        Err(error) => return out.tell(Kind::Refusal, &format!("{error:#}")).map_err(gone),
    };
    let (check, mut verdict) = (standstill.check(), [0]);
    let go_on =
        || check().and_then(|()| client.is_open().then_some(()).context("the client has gone"));
    let written = write(&mut standstill, &mut out, &go_on);
    let stored = written
        .and_then(|_| client.read_exact(&mut verdict).context("the client has not stored it"));
    if verdict == [Verdict::Stop as u8] {
        let told = out.tell(Kind::Report, &standstill.report(Instant::now()));
        standstill.end(Ending::Done, "its guest is in a snapshot");
        return told.map_err(gone);
    }
    let report = standstill.go_on();
    drop(standstill);
    match stored.and(report) {
        Ok(report) => out.tell(Kind::Report, &report),
        Err(error) => out.tell(Kind::Refusal, &format!("{error:#}")),
    }
    .map_err(gone)
}
