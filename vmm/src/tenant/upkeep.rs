//! What a tenant does by itself: it keeps its rates and its times, reports full disks, and acts on
//! crashes, faults and the host's alarms.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ringfence_backend::guest_warn;
use ringfence_backend::host_iommu::Alarm;
use ringfence_backend::iommu::NO_FAULT_READER;
use ringfence_backend::iommu::events::Event;
use ringfence_backend::iommu::status::Fault;
use ringfence_policies::OnFault;
use ringfence_policies::options::format_duration;

use super::Tenant;
use crate::host::faults::Source;
use crate::process::outcome::Ending;
use crate::process::threads::on_a_thread;
use crate::tenant::life::{GuestState, LifeStatus};
use crate::tenant::status::End;

const GLANCE: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Call it within the runtime.
pub fn start(tenant: &Arc<Tenant>) -> io::Result<()> {
    let iommu = tenant.engine.iommu();
    let must_hear = iommu.on_fault() != OnFault::Log && !iommu.status().devices.is_empty();
    let source = match Source::open() {
        Err(error) if must_hear => {
            return Err(io::Error::other(format!("{NO_FAULT_READER}: {error}")));
        }
        source => source.ok(),
    };
    set_hearing(tenant, source.is_some());
    tokio::spawn(hear_faults(tenant.clone(), source));
    tokio::spawn(every_second(tenant.clone()));
    tokio::spawn(report_full_disks(tenant.clone()));
    tokio::spawn(watch_guest(tenant.clone()));
    tokio::spawn(answer_alarms(tenant.clone()));
    tokio::spawn(keep_last_words(tenant.clone()));
    tokio::spawn(end_trials(tenant.clone()));
    tokio::spawn(keep_timeout(tenant.clone()));
    Ok(())
}

fn set_hearing(tenant: &Tenant, hears: bool) {
    tenant.hears_faults.store(hears, Ordering::Relaxed);
    tenant.engine.iommu().set_hears_faults(hears);
}

async fn every_second(tenant: Arc<Tenant>) {
    let (mut reported, mut totals) = (false, tenant.engine.iommu().totals());
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let iommu = tenant.engine.iommu();
        // A fleet engine's next VM has an IOMMU of its own.
        iommu.set_hears_faults(tenant.hears_faults.load(Ordering::Relaxed));
        let overdue =
            iommu.upkeep().filter(|_| tenant.life.status().guest_state == GuestState::Running);
        if let Some(reason) = overdue.filter(|_| !reported) {
            log::warn!("DMA stays blocked: {reason}");
        }
        reported = overdue.is_some();

        let earlier = std::mem::replace(&mut totals, iommu.totals());
        *tenant.per_second.lock() = totals.since(&earlier).per_second();
    }
}

async fn watch_guest(tenant: Arc<Tenant>) {
    while !tenant.life.upkeep(tenant.engine.iommu().has_frontend()) {
        tenant.announce_devices();
        tokio::time::sleep(GLANCE).await;
    }
    tenant.cut_off().await;
}

async fn keep_last_words(tenant: Arc<Tenant>) {
    let mut saved = None;
    loop {
        let LifeStatus { boots, crashes, .. } = tenant.life.status();
        let now = Some((boots, crashes, tenant.engine.iommu().policy()));
        let end = (now != saved).then(End::unannounced);
        tenant.last_words.lock().iter_mut().for_each(|it| tenant.save(it, end.clone()));
        saved = now;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn keep_timeout(tenant: Arc<Tenant>) {
    let Some(timeout) = tenant.life.timeout() else { return };
    tokio::time::sleep(timeout).await;
    let reason = format!(
        "the guest had not ended after its timeout of {}, and was cut off",
        format_duration(timeout)
    );
    tenant.fail(Ending::TimedOut, reason).await;
}

async fn end_trials(tenant: Arc<Tenant>) {
    loop {
        tokio::time::sleep(GLANCE).await;
        if tenant.switching.due().is_some() {
            let tenant = tenant.clone();
            // Without a thread, the trial stays due.
            let _ = on_a_thread(move || tenant.switching.end_trial(&tenant.engine.iommu())).await;
        }
    }
}

/// The device's gate is closed already.
async fn enforce_quarantine(tenant: Arc<Tenant>) {
    loop {
        let iommu = tenant.engine.iommu();
        match on_a_thread(move || iommu.enforce_quarantine()).await {
            Ok(()) => return,
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

/// Whoever unbinds a device waits, beyond any signal, until the tenant has closed it.
async fn answer_alarms(tenant: Arc<Tenant>) {
    loop {
        tokio::time::sleep(GLANCE).await;
        let Some((device, alarm)) = tenant.engine.iommu().take_alarm() else { continue };
        let (reason, event) = match alarm {
            Alarm::Recall => {
                (format!("the host takes {device} back"), Event::DeviceRecalled { device })
            }
            Alarm::Error => {
                (format!("{device} has had a PCIe error"), Event::DeviceError { device })
            }
        };
        tenant.life.events.push(event);
        let is_restartable = tenant.launched.restartable && matches!(alarm, Alarm::Error);
        let ending = if is_restartable { Ending::Restartable } else { Ending::Failed };
        tokio::spawn(tenant.clone().stop_for(ending, reason));
        if matches!(alarm, Alarm::Error) {
            enforce_quarantine(tenant.clone()).await;
        }
    }
}

async fn report_full_disks(tenant: Arc<Tenant>) {
    let mut before = Vec::new();
    loop {
        tokio::time::sleep(GLANCE).await;
        let now = tenant.full_disks();
        for disk in now.iter().filter(|disk| !before.contains(*disk)).cloned() {
            log::warn!("the guest waits until the host has room for {disk:?}");
            tenant.life.events.push(Event::DiskFull { disk });
        }
        for disk in before.into_iter().filter(|disk| !now.contains(disk)) {
            log::warn!("{disk:?} has room again");
            tenant.life.events.push(Event::DiskHasRoom { disk });
        }
        before = now;
    }
}

async fn answer_fault(tenant: &Arc<Tenant>, fault: Fault) {
    let iommu = tenant.engine.iommu();
    let lacks_segment = fault.device.matches(':').count() == 1;
    match iommu.report_fault(fault.clone()) {
        Some(OnFault::Stop) => {
            tenant
                .fail(
                    Ending::Failed,
                    format!("the IOMMU blocked {fault}, and the tenant has on_fault=stop"),
                )
                .await;
        }
        Some(OnFault::Quarantine) => enforce_quarantine(tenant.clone()).await,
        None if lacks_segment
            && iommu.status().devices.iter().any(|it| it.host_address.ends_with(&fault.device)) =>
        {
            guest_warn!(
                "the IOMMU blocked {fault}, which may be this tenant's device or that of another PCI segment"
            );
        }
        _ => {}
    }
}

async fn hear_faults(tenant: Arc<Tenant>, mut source: Option<Source>) {
    loop {
        set_hearing(&tenant, source.is_some());
        let Some(open) = &mut source else {
            tokio::time::sleep(RETRY_PAUSE).await;
            source = Source::open().ok();
            continue;
        };
        match open.next().await {
            Ok(fault) => answer_fault(&tenant, fault).await,
            Err(error) => {
                log::warn!("faults go unnoticed until the host's reader is back: {error}");
                source = None;
            }
        }
    }
}
