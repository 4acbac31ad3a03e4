//! What the host knows of the driver that the guest runs now. A reset of the IOMMU replaces all of it.

use std::time::Instant;

use ringfence_policies::{Guest, Policy};

use crate::iommu::counters::SharedCounters;
use crate::iommu::wire;
use crate::virtio::Interrupt;

pub struct Session {
    pub guest: Guest,
    /// Whether the guest's frontend follows offers of another policy.
    pub can_switch: bool,
    pub can_park: bool,
    /// The release that the frontend has named.
    pub release: Option<String>,
    pub features: u64,
    /// Where RAM ended at the frontend's HELLO.
    pub ram_end: u64,
    /// Whether a stock driver's last map was refused as an attempt at passthrough.
    pub wants_passthrough: bool,
    pub config_interrupt: Option<Interrupt>,
    /// When the guest last got a reason to start a driver.
    pub waiting_since: Instant,
    pub counters: SharedCounters,
    /// The frontend's last MEMORY request.
    pub memory: Option<wire::Memory>,
    /// What the log and the events last said is in force.
    pub announced: Option<Policy>,
}

impl Default for Session {
    fn default() -> Self {
        Self {
            guest: Guest::NoDriver,
            can_switch: false,
            can_park: false,
            release: None,
            features: 0,
            ram_end: 0,
            wants_passthrough: false,
            config_interrupt: None,
            waiting_since: Instant::now(),
            counters: SharedCounters::default(),
            memory: None,
            announced: None,
        }
    }
}

impl Session {
    pub fn has_frontend(&self) -> bool {
        matches!(self.guest, Guest::Frontend { .. })
    }

    pub fn has_stock_driver(&self) -> bool {
        matches!(self.guest, Guest::Stock(_))
    }

    /// Call it when the reply to MEMORY may have changed.
    pub fn tell_of_memory(&self) {
        self.config_interrupt.as_ref().filter(|_| self.memory.is_some()).inspect(|it| it.signal());
    }
}
