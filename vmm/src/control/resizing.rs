//! Taking memory from a running guest, and giving it back.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ringfence_policies::options::format_size;
use serde::Deserialize;

use super::replies::{Failure, Reply, no_content, on_a_thread};
use super::{Tenant, api};

const GLANCE: Duration = Duration::from_millis(100);

/// cloud-hypervisor's body.
#[derive(Deserialize)]
struct VmResize {
    desired_balloon: Option<u64>,
    desired_ram: Option<u64>,
    desired_vcpus: Option<u64>,
}

fn set_balloon(tenant: &Tenant, size: u64) -> Result<(), Failure> {
    let iommu = tenant.engine.iommu();
    // Memory can always be given back, even to a guest that is between two boots.
    let takes_more = size > iommu.balloon().map_or(0, |it| it.wanted_bytes);
    let follows = if takes_more { iommu.check_follows_balloon() } else { Ok(()) };
    follows
        .and_then(|()| iommu.set_balloon(size, tenant.engine.memory_bytes()))
        .map_err(Failure::refusal)
}

fn await_balloon(tenant: &Tenant, ram: u64, patience: Duration) -> Reply {
    let start = Instant::now();
    loop {
        let balloon = tenant.engine.iommu().status().balloon.unwrap_or_default();
        if balloon.held_bytes == balloon.wanted_bytes {
            return Ok(no_content());
        } else if start.elapsed() >= patience {
            let has = format_size(ram.saturating_sub(balloon.held_bytes) >> 20 << 20);
            let why =
                balloon.reason.unwrap_or("it goes on trying, with whatever it can spare".into());
            return Err(Failure::late(
                tenant.why_late(&format!("its guest has {has} so far; {why}")),
            ));
        }
        thread::sleep(GLANCE);
    }
}

/// It answers once the guest has that size.
pub async fn resize(body: &[u8], tenant: Arc<Tenant>) -> Reply {
    let api::Resize { size_bytes, timeout_ms } =
        serde_json::from_slice(body).map_err(Failure::bad_request)?;
    let (timeout_ms, ram) =
        (timeout_ms.unwrap_or(api::DEFAULT_TIMEOUT_MS), tenant.engine.memory_bytes());
    if timeout_ms > api::MAX_TIMEOUT_MS {
        return Err(Failure::bad_request("the timeout is over an hour"));
    }
    let size = ram.checked_sub(size_bytes).ok_or(Failure::refusal(format!(
        "its guest has only {} of RAM; on cloud-hypervisor, add more with `ch-remote resize --memory`",
        format_size(ram)
    )))?;
    on_a_thread(move || {
        set_balloon(&tenant, size)?;
        await_balloon(&tenant, ram, Duration::from_millis(timeout_ms))
    })
    .await?
}

/// As in cloud-hypervisor, it answers once the guest is asked.
pub async fn resize_vm(body: &[u8], tenant: Arc<Tenant>) -> Reply {
    match serde_json::from_slice(body).map_err(Failure::bad_request)? {
        VmResize { desired_balloon: Some(size), desired_ram: None, desired_vcpus: None } => {
            on_a_thread(move || set_balloon(&tenant, size).map(|()| no_content())).await?
        }
        _ => Err(Failure::bad_request(
            "this socket takes only desired_balloon; RAM and vCPUs are added through --api-socket",
        )),
    }
}
