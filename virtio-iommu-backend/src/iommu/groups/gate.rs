//! An endpoint's gate and its faults. A fault closes the gate without waiting for any request.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Endpoint;
use crate::host_iommu::{Alarm, DmaGate};
use crate::iommu::status::{DeviceStatus, Dma};

#[derive(Default)]
struct State {
    /// Whether the group's mode has a use for the device's DMA.
    is_wanted: bool,
    is_quarantined: bool,
    /// Nothing lifts the quarantine of a device that has had an error.
    is_broken: bool,
    faults: u64,
}

pub struct Gate {
    /// Its PCI address in the guest. That is the endpoint's id, unless a VMM has put it elsewhere.
    guest_address: AtomicU32,
    pub name: String,
    device: Arc<dyn DmaGate>,
    state: Mutex<State>,
}

impl Gate {
    pub fn of(endpoint: &Endpoint) -> Self {
        let (name, device) = (endpoint.name.clone(), endpoint.gate.clone());
        Self { guest_address: endpoint.id.into(), name, device, state: Mutex::default() }
    }

    pub fn guest_address(&self) -> u32 {
        self.guest_address.load(Relaxed)
    }

    pub fn set_guest_address(&self, address: u32) {
        self.guest_address.store(address, Relaxed);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.device.set_open(state.is_wanted && !state.is_quarantined);
    }

    pub fn set_open(&self, open: bool) {
        self.change(|state| state.is_wanted = open);
    }

    pub fn may_be_finishing(&self) -> bool {
        self.device.may_be_finishing()
    }

    pub fn count_fault(&self, quarantine: bool) {
        self.state.lock().faults += 1;
        if quarantine {
            self.change(|state| state.is_quarantined = true);
        }
    }

    /// After an error, nothing that the device does can be trusted.
    pub fn take_alarm(&self) -> Option<Alarm> {
        let alarm = self.device.take_alarm()?;
        if alarm == Alarm::Error {
            self.change(|state| (state.is_quarantined, state.is_broken) = (true, true));
        }
        Some(alarm)
    }

    pub fn is_quarantined(&self) -> bool {
        self.state.lock().is_quarantined
    }

    pub fn lift_quarantine(&self) {
        if self.is_quarantined() {
            self.change(|state| state.is_quarantined = state.is_broken);
        }
    }

    /// Adds what faults have done to the device.
    pub fn complete(&self, status: &mut DeviceStatus, hears_faults: bool) {
        let state = self.state.lock();
        status.faults = hears_faults.then_some(state.faults);
        if state.is_quarantined {
            status.dma = Dma::Quarantined;
        }
    }
}
