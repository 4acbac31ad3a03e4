//! The PCI root: one bus, whose config space is reached through ECAM and through ports.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Context;
use parking_lot::Mutex;
use ringfence_backend::pci::registers::{HEADER_TYPE, copy_overlap};
use ringfence_backend::pci::{ConfigSpace, PciFunction};
use serde::{Deserialize, Serialize};

use super::bus::{BusDevice, Claim};
use super::devices::{place, write_reset_control};
use super::halt::Halt;
use super::layout;
use super::vm::Vm;
use crate::config::slots::PciAddress;

mod bar;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod intx;
mod msi;
mod msix;
mod plugged;
mod vector;
mod windows;

use plugged::{FunctionState, Plugged};
pub use windows::Windows;

pub struct PciRoot {
    bridge: ConfigSpace,
    functions: BTreeMap<PciAddress, Mutex<Plugged>>,
    /// The address register among the configuration ports.
    selected: AtomicU32,
}

#[derive(Deserialize, Serialize)]
pub struct BusState {
    selected: u32,
    functions: BTreeMap<u8, FunctionState>,
}

impl PciRoot {
    /// Plugs the functions in and assigns their BARs, as firmware would.
    pub fn install(
        vm: &Arc<Vm>,
        functions: Vec<(PciAddress, Arc<dyn PciFunction>)>,
        mut windows: Windows,
        halt: &Arc<Halt>,
    ) -> anyhow::Result<(Arc<Self>, Vec<Claim>)> {
        // The ids of a generic host bridge.
        let bridge = ConfigSpace::new(0x1b36, 0x0008, 0x06_00_00);
        let mut root = Self { bridge, functions: BTreeMap::new(), selected: 0.into() };
        for (address, function) in functions.iter().cloned() {
            let failed = || format!("cannot plug a device into PCI slot {}", address.slot());
            let plugged = Plugged::new(vm, address, function, &mut windows).with_context(failed)?;
            root.functions.insert(address, Mutex::new(plugged));
        }
        let root = Arc::new(root);
        for (address, function) in functions {
            let root = Arc::downgrade(&root);
            function.watch_bars(Arc::new(move || {
                root.upgrade()
                    .iter()
                    .for_each(|root| root.functions[&address].lock().follow_direct_ranges());
            }));
            let vm = Arc::downgrade(vm);
            function.use_backlog(Arc::new(move |most_waiting| {
                vm.upgrade().iter().for_each(|vm| vm.backlog.deliver(&vm.mmio, Some(most_waiting)))
            }));
        }
        let ports = ConfigPorts { root: root.clone(), halt: halt.clone() };
        let claims = vec![
            place(&vm.mmio, layout::ECAM, root.clone())?,
            place(&vm.ports, layout::PCI_CONFIG_PORTS, Arc::new(ports))?,
        ];
        Ok((root, claims))
    }

    pub fn save(&self, addresses: &[PciAddress]) -> BusState {
        let functions = addresses.iter().map(|it| (it.0, self.functions[it].lock().save()));
        BusState { selected: self.selected.load(Ordering::Relaxed), functions: functions.collect() }
    }

    pub fn load(&self, addresses: &[PciAddress], mut state: BusState) -> anyhow::Result<()> {
        let differs = "the machine's disks or its IOMMU would be in other PCI slots";
        anyhow::ensure!(state.functions.len() == addresses.len(), differs);
        self.selected.store(state.selected, Ordering::Relaxed);
        for address in addresses {
            let saved = state.functions.remove(&address.0).context(differs)?;
            anyhow::ensure!(
                self.functions[address].lock().load(saved),
                "a disk lacks a feature that the guest uses, such as discard; put it on storage of the saved one's kind"
            );
        }
        Ok(())
    }
}

/// The function and register at an ECAM offset, if the access stays within one aligned word.
fn decode(offset: u64, length: usize) -> Option<(PciAddress, u16)> {
    let fits = length > 0 && offset as usize % 4 + length <= 4;
    fits.then_some((PciAddress((offset >> 12) as u8), offset as u16 & 0xfff))
}

impl BusDevice for PciRoot {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let Some((address, register)) = decode(offset, data.len()) else { return };
        if address == PciAddress(0) {
            self.bridge.read(register, data);
        } else if let Some(function) = self.functions.get(&address) {
            function.lock().read_config(register, data);
            // The guest's slots are not the host's, so only we know which have several functions.
            let several = self.functions.contains_key(&PciAddress::new(address.slot(), 1));
            copy_overlap(data, register, &[u8::from(several) << 7], HEADER_TYPE);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let Some((address, register)) = decode(offset, data.len()) else { return };
        if let Some(function) = self.functions.get(&address) {
            function.lock().write_config(register, data);
        }
    }
}

struct ConfigPorts {
    root: Arc<PciRoot>,
    halt: Arc<Halt>,
}

impl ConfigPorts {
    /// The ECAM offset behind a byte of the data port, if bus 0 is selected.
    fn target(&self, port: u64) -> Option<u64> {
        let selected = u64::from(self.root.selected.load(Ordering::Relaxed));
        (port >= 4 && selected >> 16 == 0x8000)
            .then_some((selected & 0xff00) << 4 | selected & 0xfc | port & 3)
    }
}

impl BusDevice for ConfigPorts {
    fn read(&self, port: u64, data: &mut [u8]) {
        match (port, data.len(), self.target(port)) {
            (0, 4, _) => {
                data.copy_from_slice(&self.root.selected.load(Ordering::Relaxed).to_le_bytes())
            }
            (_, _, Some(offset)) => self.root.read(offset, data),
            _ => {}
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        const RESET: u64 = layout::RESET_PORT - layout::PCI_CONFIG_PORTS.start;
        match (port, data, self.target(port)) {
            (0, &[a, b, c, d], _) => {
                self.root.selected.store(u32::from_le_bytes([a, b, c, d]), Ordering::Relaxed);
            }
            (RESET, &[value], _) => write_reset_control(&self.halt, value),
            (_, _, Some(offset)) => self.root.write(offset, data),
            _ => {}
        }
    }
}
