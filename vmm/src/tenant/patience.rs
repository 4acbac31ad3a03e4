//! How long a guest has to power off after its button is pressed.

use std::time::{Duration, Instant};

use ringfence_backend::iommu::status::Dma;

use super::Tenant;
use crate::config::values::MAX_STOP_TIMEOUT;

/// Without a `--stop-timeout`, a guest that writes nothing in this time has not heard its button.
const TO_REACT: Duration = Duration::from_secs(30);
/// One that has written something is shutting down, and a service may take minutes in silence.
const TO_FINISH: Duration = Duration::from_secs(300);

pub struct Patience {
    began: Instant,
    /// The operator's.
    timeout: Option<Duration>,
    /// `None` once the guest has reacted, or if that cannot be seen.
    activity: Option<u64>,
    /// The time for which its writes have waited for room on the host.
    stalled: Duration,
    last_look: Instant,
}

/// A number that changes whenever the guest writes to a disk, its console or a device.
fn activity(tenant: &Tenant) -> Option<u64> {
    let iommu = tenant.engine.iommu();
    let status = iommu.status();
    let is_unseen = status.guest.is_none() && status.devices.iter().any(|it| it.dma == Dma::AllRam);
    let written = tenant.engine.bytes_written().filter(|_| !is_unseen)?;
    Some(written.wrapping_add(tenant.life.console.output.end()).wrapping_add(iommu.totals().maps))
}

/// Both methods may block for a moment.
impl Patience {
    /// Call it before the first press.
    pub fn new(tenant: &Tenant, timeout: Option<Duration>) -> Self {
        let (began, activity) =
            (Instant::now(), timeout.map_or_else(|| activity(tenant), |_| None));
        Self { began, timeout, activity, stalled: Duration::ZERO, last_look: began }
    }

    /// The time that the guest has had, once that is over.
    pub fn spent(&mut self, tenant: &Tenant) -> Option<Duration> {
        let since_last_look = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        if !tenant.engine.full_disks().is_empty() {
            (self.stalled, self.activity) = (self.stalled + since_last_look, None);
        }
        if self.began.elapsed() >= TO_REACT {
            self.activity = self.activity.filter(|before| activity(tenant) == Some(*before));
        }
        let by_default = match self.activity {
            Some(_) => TO_REACT,
            None => (TO_FINISH + Duration::from_secs(self.stalled.as_secs())).min(MAX_STOP_TIMEOUT),
        };
        Some(self.timeout.unwrap_or(by_default)).filter(|limit| self.began.elapsed() >= *limit)
    }
}
