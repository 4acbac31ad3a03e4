//! What has happened to a tenant lately, for whoever follows it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::status::{Fault, Outcome, Rejection, Switching};

const KEPT: usize = 256;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    /// The guest's IOMMU driver has started. Without a policy its DMA is blocked.
    DriverStarted {
        policy: Option<String>,
    },
    DriverStopped,
    /// A stock driver has begun or ceased to bypass the IOMMU.
    InForce {
        policy: Option<String>,
    },
    SwitchStarted(Switching),
    SwitchEnded {
        #[serde(flatten)]
        switching: Switching,
        #[serde(flatten)]
        outcome: Outcome,
    },
    Rejection(Rejection),
    Fault(Fault),
    Quarantine {
        device: String,
    },
    /// A driver was unbound with buffers still mapped, and the frontend has unmapped them.
    Leak {
        device: String,
        buffers: u64,
    },
    /// The host has no room for a disk image to grow in, so the guest's writes wait.
    DiskFull {
        disk: String,
    },
    DiskHasRoom {
        disk: String,
    },
    /// The guest's power button has been pressed.
    Stopping,
    Booted {
        boots: u64,
    },
    Crashed {
        reason: String,
    },
    /// The guest keeps rebooting, so its next boot has to wait.
    RebootLoop {
        delay_ms: u64,
    },
    Paused,
    Resumed,
    /// The guest has started its devices again after they were parked. A reason says why not.
    Woken {
        reason: Option<String>,
    },
    /// The running tenant has got a device.
    DeviceAdded {
        device: String,
    },
    /// The guest has let go of a device, which now reaches nothing.
    DeviceRemoved {
        device: String,
    },
    /// The host wants the device back, as when it is unbound or its virtual functions go.
    DeviceRecalled {
        device: String,
    },
    /// The device has had a PCIe error that cannot be corrected.
    DeviceError {
        device: String,
    },
    /// The tenant runs on newer programs. If ringfence is one of them, this process sends no more events.
    Upgraded,
    /// The tenant's last event.
    Ended {
        exit_code: u8,
        reason: Option<String>,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    /// From 1. A gap means that the reader fell behind.
    pub sequence: u64,
    /// Milliseconds since 1970.
    pub time_ms: u64,
    #[serde(flatten)]
    pub event: Event,
}

/// Clones are the same list, which has a lock of its own.
#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<VecDeque<Record>>>);

impl Events {
    pub fn push(&self, event: Event) {
        let mut records = self.0.lock();
        let sequence = records.back().map_or(0, |last| last.sequence) + 1;
        let time_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        if records.len() == KEPT {
            records.pop_front();
        }
        records.push_back(Record { sequence, time_ms, event });
    }

    pub fn after(&self, sequence: u64) -> Vec<Record> {
        self.0.lock().iter().filter(|record| record.sequence > sequence).cloned().collect()
    }
}
