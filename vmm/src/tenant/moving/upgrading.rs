//! Moving a tenant to the programs that are installed now. A new cloud-hypervisor takes the place of the
//! old one under running devices. A new ringfence is a successor, to which the guest moves.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::ensure;
use ringfence_backend::iommu::events::Event;

use super::audience::{Audience, refusal};
use super::departure::{Departure, Fate};
use super::{Destination, Wish, offer};
use crate::process::systemd;
use crate::tenant::Tenant;
use crate::tenant::snapshot::{Link, Report, Standstill};

fn replace_vmm(tenant: &Tenant, wish: &Wish) -> anyhow::Result<Report> {
    let mut standstill = Standstill::without_parking(tenant).map_err(refusal)?;
    standstill.engine.start_new_vmm().map_err(refusal)?;
    if wish.dry_run {
        return Ok(Report::default());
    }
    let check = standstill.check();
    let replaced = standstill
        .pause(&mut Default::default(), &check)
        .and_then(|_| standstill.engine.pass_to_new_vmm());
    let report = standstill.go_on()?;
    replaced.map_err(|error| refusal(error.context("its guest goes on as before")))?;
    tenant.life.events.push(Event::Upgraded);
    Ok(report)
}

/// Whoever has started this process must not take its end for the tenant's.
fn check_can_be_outlived() -> anyhow::Result<()> {
    ensure!(
        !systemd::unit_ends_with_us(),
        "its systemd unit would end with this process; give the unit Type=notify, as the packaged ones have"
    );
    ensure!(
        systemd::hears_us() || !crate::host::namespaces::has_own_processes(),
        "it runs in a container, which would end with this process; migrate it to a new one"
    );
    Ok(())
}

/// Returns `None` if the guest has left, and the audience has been told.
fn pass_to_successor(
    tenant: &Tenant,
    wish: &Wish,
    audience: &Audience,
    upgraded: &[String],
) -> anyhow::Result<Option<Report>> {
    let prepare = || {
        check_can_be_outlived()?;
        let mut departure = Departure::begin(tenant, true)?;
        let (mut manifest, files) = departure.manifest()?;
        manifest.moving.iter_mut().for_each(|it| it.is_rehearsal = wish.dry_run);
        let (process, socket) = tenant.engine.start_successor()?;
        let link = Link::new(socket)?;
        link.wait_only_while(audience.is_wanted());
        link.attach(files);
        offer(&link, &manifest).map(|()| (departure, link, process))
    };
    let (mut departure, link, process) = prepare().map_err(refusal)?;
    if wish.dry_run {
        Destination::new(link).call_off("the source has only checked");
        return Ok(Some(Report::default()));
    }
    let pass_on = || {
        tenant.pass_on();
        systemd::name_successor(process)
            .unwrap_or_else(|error| log::error!("cannot tell systemd: {error}"));
    };
    let mut fate = departure.go(link, wish, audience, pass_on)?;
    if let Fate::Left(report) = &mut fate {
        report.upgraded = upgraded.into();
    }
    departure.conclude(fate, audience, "its guest goes on in a newer process");
    Ok(None)
}

/// Blocks until the guest runs on the new programs, or as before.
pub fn upgrade(tenant: &Arc<Tenant>, command: UnixStream, wish: &Wish) -> anyhow::Result<()> {
    let (audience, upgraded) =
        (Audience::command(tenant, &Link::new(command)?), tenant.replaced_programs());
    let result = match upgraded.is_empty() {
        true => Ok(Some(Report::default())),
        false if !tenant.launched.is_only_client() => Err(refusal(anyhow::anyhow!(
            "another program runs or controls its VM, and can move that with a local vm.send-migration"
        ))),
        false if !tenant.program.is_replaced() && tenant.engine.can_replace_vmm() => {
            replace_vmm(tenant, wish).map(Some)
        }
        false => pass_to_successor(tenant, wish, &audience, &upgraded),
    };
    match result {
        Ok(report) => report
            .into_iter()
            .for_each(|report| audience.succeed(&Report { upgraded: upgraded.clone(), ..report })),
        Err(error) => audience.fail(&error),
    }
    Ok(())
}
