//! The port at which Linux's pvpanic driver tells of a panic.

use std::sync::Arc;

use ringfence_backend::iommu::{Crash, CrashWatcher, wire};

use super::place;
use crate::engines::embedded::bus::{BusDevice, Claim};
use crate::engines::embedded::layout::PVPANIC_PORT;
use crate::engines::embedded::vm::Vm;

const EVENTS: u8 = wire::CRASH_PANIC | wire::CRASH_DUMP;

struct Pvpanic(CrashWatcher);

impl BusDevice for Pvpanic {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(EVENTS);
    }

    fn write(&self, _: u64, data: &[u8]) {
        if let Some(crash) = data.first().and_then(|bits| Crash::of(bits & EVENTS)) {
            self.0(Some(crash));
        }
    }
}

pub fn install_pvpanic(vm: &Vm, watcher: CrashWatcher) -> anyhow::Result<Claim> {
    place(&vm.ports, PVPANIC_PORT..PVPANIC_PORT + 1, Arc::new(Pvpanic(watcher)))
}
