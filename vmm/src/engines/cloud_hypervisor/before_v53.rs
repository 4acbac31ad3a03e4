//! All that cloud-hypervisor needs before v53. It ends when its guest powers off, takes each flag
//! only once, and chooses its devices' slots itself.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use ringfence_backend::iommu::Iommu;

use super::binary::Version;
use super::{Upstream, vm_config};
use crate::config::slots::PciAddress;
use crate::config::{DeviceSpec, EngineFlags};
use crate::engines::vfio_user::Placement;

/// A vCPU may be waiting for the answer while cloud-hypervisor waits for that vCPU.
const LOCATOR_PATIENCE: Duration = Duration::from_secs(20);

pub struct BeforeV53;

impl Version for BeforeV53 {
    fn can_outlast_a_power_off(&self) -> bool {
        false
    }

    fn placement(&self, socket: &Path) -> Box<dyn Placement> {
        let vmm = Upstream::of_another(socket.into()).within(LOCATOR_PATIENCE);
        Box::new(Asked::new(move || vm_config::slots_by_id(&vmm.info().unwrap_or_default())))
    }

    /// Joins each list that ringfence adds to into one flag.
    fn adapt(&self, mut arguments: EngineFlags) -> EngineFlags {
        for list in ["--net", "--disk", "--user-device", "--landlock-rules"] {
            let values = arguments.take(list).unwrap_or_default().into_iter();
            // A value with a hyphen would become a flag if it stood alone.
            let (hyphened, plain): (Vec<_>, Vec<_>) =
                values.partition(|value| value.as_encoded_bytes().starts_with(b"-"));
            hyphened.iter().for_each(|value| arguments.push_text(list, value));
            let joined = (!plain.is_empty()).then(|| list.into()).into_iter().chain(plain);
            arguments = arguments.words().into_iter().chain(joined).collect();
        }
        arguments
    }
}

#[derive(Default)]
struct State {
    /// The IOMMU's address for each device, by the VMM's id.
    devices: BTreeMap<String, PciAddress>,
    is_known: bool,
}

/// Asks the VMM where it has put the devices.
struct Asked<Locator> {
    /// Returns the slot of each of the VMM's devices, by their ids.
    locate: Locator,
    state: Mutex<State>,
}

impl<Locator> Asked<Locator> {
    fn new(locate: Locator) -> Self {
        Self { locate, state: Mutex::default() }
    }
}

impl<Locator: Fn() -> BTreeMap<String, u8> + Send + Sync> Placement for Asked<Locator> {
    fn takes_slots(&self) -> bool {
        false
    }

    fn check(&self, devices: &[DeviceSpec]) -> anyhow::Result<()> {
        ensure!(
            devices.iter().all(|device| device.slot.is_none()),
            "this cloud-hypervisor chooses its slots itself; remove pci_device_id, or install v53"
        );
        Ok(())
    }

    fn expect(&self, id: &str, address: PciAddress) {
        let mut state = self.state.lock();
        state.devices.insert(id.into(), address);
        state.is_known = false;
    }

    fn forget(&self, id: &str) {
        self.state.lock().devices.remove(id);
    }

    fn doubt(&self) {
        self.state.lock().is_known = false;
    }

    fn settle(&self, iommu: &Iommu) {
        let mut state = self.state.lock();
        if state.is_known || state.devices.is_empty() {
            return;
        }
        let slots = (self.locate)();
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
    let placement = Asked::new(move || {
        *count.lock() += 1;
        slots.lock().clone()
    });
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

#[test]
fn each_list_is_given_once() {
    let given = "--user-device=a=1 --disk=b=2 -v --user-device c=3 d=4 --disk=--device=e --net f";
    let joined = BeforeV53.adapt(given.split(' ').collect()).words();
    let expected = "-v --net f --disk=--device=e --disk b=2 --user-device a=1 c=3 d=4";
    assert_eq!(joined.join(" ".as_ref()), expected);
}
