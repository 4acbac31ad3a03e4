//! Where the devices are on the guest's bus, if the VMM chooses that itself.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use ringfence_backend::iommu::Iommu;

use crate::slots::PciAddress;

/// Asks the VMM for the slot of each of its devices, by their ids.
pub type Locator = std::sync::Arc<dyn Fn() -> BTreeMap<String, u8> + Send + Sync>;

#[derive(Default)]
struct State {
    /// By the VMM's id, what the IOMMU calls each.
    devices: BTreeMap<String, PciAddress>,
    is_known: bool,
}

#[derive(Default)]
pub struct Placement {
    /// `None` if the VMM puts each device where it is told to.
    locator: Option<Locator>,
    state: Mutex<State>,
}

impl Placement {
    pub fn new(locator: Option<Locator>) -> Self {
        Self { locator, state: Mutex::default() }
    }

    pub fn is_ours(&self) -> bool {
        self.locator.is_none()
    }

    pub fn expect(&self, id: &str, address: PciAddress) {
        let mut state = self.state.lock();
        state.devices.insert(id.into(), address);
        state.is_known = false;
    }

    pub fn forget(&self, id: &str) {
        self.state.lock().devices.remove(id);
    }

    /// At each boot, the VMM fills its bus afresh.
    pub fn doubt(&self) {
        self.state.lock().is_known = false;
    }

    /// Call it before a request of the guest is served, which may name a device.
    pub fn settle(&self, iommu: &Iommu) {
        let Some(locate) = &self.locator else { return };
        let mut state = self.state.lock();
        if state.is_known || state.devices.is_empty() {
            return;
        }
        let slots = locate();
        for (id, address) in &state.devices {
            slots
                .get(id)
                .inspect(|slot| iommu.place(address.0.into(), PciAddress::new(**slot, 0).0.into()));
        }
        state.is_known = state.devices.keys().all(|id| slots.contains_key(id));
    }
}

#[test]
fn the_vmm_is_asked_until_it_has_every_device_and_again_at_each_boot() {
    use std::sync::Arc;

    let (answer, questions) = (Arc::new(Mutex::new(BTreeMap::new())), Arc::new(Mutex::new(0)));
    let (slots, count) = (answer.clone(), questions.clone());
    let placement = Placement::new(Some(Arc::new(move || {
        *count.lock() += 1;
        slots.lock().clone()
    })));
    let iommu = Iommu::new(Default::default());
    let asked_after_two_requests = || {
        (0..2).for_each(|_| placement.settle(&iommu));
        std::mem::take(&mut *questions.lock())
    };
    placement.expect("nic", PciAddress::new(16, 0));
    assert_eq!(asked_after_two_requests(), 2);
    answer.lock().insert("nic".to_owned(), 5);
    assert_eq!(asked_after_two_requests(), 1);
    placement.doubt();
    assert_eq!(asked_after_two_requests(), 1);
}
