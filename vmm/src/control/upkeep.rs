//! What a tenant does by itself: it keeps its rates, reports full disks, and acts on faults.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ringfence_backend::iommu::NO_FAULT_READER;
use ringfence_backend::iommu::events::Event;
use ringfence_policies::OnFault;

use super::Tenant;
use crate::host::faults::Source;
use crate::outcome::Ending;

const DISK_PAUSE: Duration = Duration::from_millis(250);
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
    Ok(())
}

fn set_hearing(tenant: &Tenant, hears: bool) {
    tenant.hears_faults.store(hears, Ordering::Relaxed);
    tenant.engine.iommu().set_hears_faults(hears);
}

async fn every_second(tenant: Arc<Tenant>) {
    let (mut reported, mut exits, mut then) = (false, 0, Instant::now());
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let iommu = tenant.engine.iommu();
        // A fleet engine's next VM has an IOMMU of its own.
        iommu.set_hears_faults(tenant.hears_faults.load(Ordering::Relaxed));
        let overdue = iommu.upkeep();
        if let Some(reason) = overdue.filter(|_| !reported) {
            log::warn!("DMA stays blocked: {reason}");
        }
        reported = overdue.is_some();

        let earlier = std::mem::replace(&mut exits, iommu.exits());
        let seconds = std::mem::replace(&mut then, Instant::now()).elapsed().as_secs_f64();
        let rate = exits.saturating_sub(earlier) as f64 / seconds;
        tenant.exits_per_second.store(rate.round() as u64, Ordering::Relaxed);
    }
}

async fn report_full_disks(tenant: Arc<Tenant>) {
    let mut before = Vec::new();
    loop {
        tokio::time::sleep(DISK_PAUSE).await;
        let now = tenant.full_disks();
        for disk in now.iter().filter(|disk| !before.contains(*disk)).cloned() {
            log::warn!("the guest waits until the file system of {disk:?} has room");
            tenant.engine.iommu().record(Event::DiskFull { disk });
        }
        for disk in before.into_iter().filter(|disk| !now.contains(disk)) {
            log::warn!("{disk:?} has room again");
            tenant.engine.iommu().record(Event::DiskHasRoom { disk });
        }
        before = now;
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
            Ok(fault)
                if tenant.engine.iommu().report_fault(fault.clone()) == Some(OnFault::Stop) =>
            {
                tenant
                    .fail(
                        Ending::Failed,
                        format!("the IOMMU blocked {fault}, and the tenant has on_fault=stop"),
                    )
                    .await;
            }
            Ok(_) => {}
            Err(error) => {
                log::warn!("faults go unnoticed until the host's reader is back: {error}");
                source = None;
            }
        }
    }
}
