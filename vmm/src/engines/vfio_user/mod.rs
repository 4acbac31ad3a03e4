//! The IOMMU and the assigned devices, offered to another VMM over vfio-user.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::ensure;
use parking_lot::Mutex;
use ringfence_backend::iommu::{Iommu, wire};
use ringfence_backend::vfio::{AssignedDevice, Conveyed};
use ringfence_backend::virtio::VirtioPci;
use ringfence_policies::FitError;

use crate::config::slots::{PciAddress, Slots};
use crate::config::{Assignment, Checked, DeviceSpec, KeyValues, Shape};
use crate::host::stale_data;
use crate::tenant::devices::{self, Bus, IOMMU_SLOT, ProtectedDevice};
use crate::tenant::life::Life;

mod connection;
mod decoding;
mod handover;
mod interrupts;
mod kicker;
mod listener;
mod placement;
mod ram;

use handover::Generations;
pub use handover::Handover;
use listener::{Listener, function_server};
pub use placement::{AsOffered, Placement};
use ram::SharedRam;
pub use ram::map_again;

pub const IOMMU_ID: &str = "_ringfence";
pub const KICKER_ID: &str = "_ringfence_kicker";
/// VMMs fill their bus from its start, so a device here moves no other.
const KICKER_SLOT: u8 = 31;
/// VMMs leave a hole of up to this size below 4 GiB.
const RAM_HOLE: u64 = 1 << 30;
const PLENTY_OF_SLOTS: usize = 16;

/// What the VMM has to be told of one function.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Offer {
    pub id: String,
    pub socket: PathBuf,
    /// The IOMMU knows a device by its address, so the VMM may not choose another unnoticed.
    pub slot: u8,
    /// False for a VMM that takes no slot, and is asked for the one that it chose.
    #[serde(skip)]
    pub names_slot: bool,
    /// The host's device; `None` for the IOMMU and its kicker.
    pub device: Option<PathBuf>,
    /// Only the kicker has these. It is a generic vhost-user device, and the others use vfio-user.
    #[serde(skip)]
    pub queue_sizes: Option<Vec<u16>>,
}

impl Offer {
    /// What cloud-hypervisor's flags and API calls name such a function.
    pub fn kind(&self) -> &'static str {
        if self.queue_sizes.is_some() { "generic-vhost-user" } else { "user-device" }
    }

    /// The value of that flag.
    pub fn keys(&self) -> KeyValues {
        let mut keys = KeyValues::default()
            .with("socket", &self.socket.to_string_lossy())
            .with("id", &self.id);
        if let Some(sizes) = &self.queue_sizes {
            keys = keys.with("device_type", &wire::KICKER_ID.to_string());
            keys = keys.with_numbers("queue_sizes", sizes);
        }
        self.named_slot()
            .into_iter()
            .fold(keys, |it, slot| it.with("pci_device_id", &slot.to_string()))
    }

    pub fn host_address(&self) -> Option<String> {
        Some(self.device.as_ref()?.canonicalize().ok()?.file_name()?.to_str()?.into())
    }

    pub fn named_slot(&self) -> Option<u8> {
        self.names_slot.then_some(self.slot)
    }
}

pub struct Shared {
    pub iommu: Arc<Iommu>,
    pub ram: Arc<SharedRam>,
    pub vcpus: u16,
    /// The bitmap in which the VMM expects the kicker's writes while it migrates.
    pub kickers_log: Mutex<Option<File>>,
    /// Each device's listener closes it.
    assigned: Mutex<Vec<Weak<AssignedDevice>>>,
    generations: Generations,
    placement: Box<dyn Placement>,
}

impl Shared {
    pub fn assigned(&self) -> Vec<Arc<AssignedDevice>> {
        self.assigned.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Call it when the VMM has put a device on its bus.
    pub fn find_devices(&self) {
        self.placement.settle(&self.iommu);
    }
}

/// The functions that a VMM is offered. Dropping this stops all DMA, even if the VMM is still there.
pub struct Offers {
    pub shared: Arc<Shared>,
    /// Whether the IOMMU is offered even without a use, because a restored guest has it.
    pub keeps_iommu: bool,
    /// The first devices to be added, if another process on this host still has them open.
    pub conveyed: Option<Vec<Conveyed>>,
    assignment: Assignment,
    folder: PathBuf,
    offered: Vec<(Offer, Listener)>,
    /// Functions that the VMM was told to remove, and whose guest may still have them.
    leaving: Vec<(Offer, Listener)>,
    /// cloud-hypervisor can keep the slot of a function that it failed to add.
    refused_slots: Vec<u8>,
}

impl Offers {
    pub fn new(
        folder: &Path,
        checked: &Checked,
        placement: Box<dyn Placement>,
        life: &Arc<Life>,
    ) -> anyhow::Result<Self> {
        let (iommu, vcpus) = (devices::new_iommu(checked, None, life)?, checked.shape.sizing.vcpus);
        let (ram, (kickers_log, assigned, generations)) =
            (SharedRam::new(iommu.clone()), Default::default());
        let shared =
            Arc::new(Shared { ram, iommu, vcpus, kickers_log, assigned, generations, placement });
        Ok(Self {
            shared,
            keeps_iommu: false,
            conveyed: None,
            assignment: checked.spec.assignment(),
            folder: folder.into(),
            offered: Vec::new(),
            leaving: Vec::new(),
            refused_slots: Vec::new(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.offered.is_empty() && self.leaving.is_empty()
    }

    pub fn has_devices(&self) -> bool {
        self.all().any(|offer| offer.device.is_some())
    }

    /// The functions that are offered, and then those that are leaving.
    pub fn all(&self) -> impl Iterator<Item = &Offer> {
        self.offered.iter().chain(&self.leaving).map(|(offer, _)| offer)
    }

    /// The devices that are offered, each with the slot and the id that it has.
    pub fn devices(&self) -> Vec<DeviceSpec> {
        let describe = |(offer, _): &(Offer, _)| {
            let (slot, id) = (offer.named_slot(), Some(offer.id.clone()));
            Some(DeviceSpec {
                path: offer.device.clone()?,
                taking: Default::default(),
                iommu: true,
                slot,
                id,
            })
        };
        self.offered.iter().filter_map(describe).collect()
    }

    pub fn find(&self, id: &str) -> Option<&Offer> {
        self.offered.iter().map(|(offer, _)| offer).find(|offer| offer.id == id)
    }

    /// Offers all of the devices or none. The IOMMU comes first, with the first that needs it, or
    /// for a balloon.
    pub fn add(&mut self, specs: &[DeviceSpec], shape: &Shape) -> anyhow::Result<Vec<Offer>> {
        let Shape { used_slots, memory_bytes, .. } = shape;
        self.shared.placement.check(specs)?;
        ensure!(
            specs.is_empty()
                || self.assignment.allowed.mmio_stale_data
                || !stale_data::is_unmitigated(),
            "{}; {}",
            stale_data::FINDING,
            stale_data::FIX
        );
        let mut slots = Slots::reserving(specs.iter().filter_map(|spec| spec.slot))?;
        let ours = self.all().map(|offer| offer.slot);
        for slot in ours.chain(used_slots.iter().copied()) {
            let wanted = specs.iter().any(|spec| spec.slot == Some(slot));
            ensure!(!wanted, "pci_device_id={slot} is taken; choose another");
            slots.avoid(slot);
        }
        // Refused slots get another try before the devices run out of slots.
        if used_slots.len() + self.refused_slots.len() + specs.len() > PLENTY_OF_SLOTS {
            self.refused_slots.clear();
        }
        self.refused_slots.iter().for_each(|slot| slots.avoid(*slot));
        let has_use = self.shared.iommu.balloon().is_some() || specs.iter().any(|spec| spec.iommu);
        let needs_iommu = (has_use || self.keeps_iommu) && self.find(IOMMU_ID).is_none();
        let iommu_slot = needs_iommu.then(|| slots.take(IOMMU_SLOT)).transpose()?;
        let iommu = self.shared.iommu.clone();
        let adds_kicker =
            needs_iommu && self.shared.placement.takes_kicker() && slots.try_take(KICKER_SLOT);
        let bus = Bus::Foreign { has_kicker: adds_kicker || self.find(KICKER_ID).is_some() };
        let devices =
            devices::open(&iommu, specs, &mut slots, bus, self.assignment, self.conveyed.take())?;
        let mut assigned = self.shared.assigned.lock();
        assigned.retain(|it| it.strong_count() > 0);
        assigned.extend(devices.iter().map(|it| Arc::downgrade(&it.assigned)));
        drop(assigned);
        if !devices.is_empty() {
            self.check_fit(*memory_bytes)?;
        }

        let mut added = Vec::new();
        if let Err(error) = self.listen(iommu_slot, adds_kicker, devices, &mut added) {
            added.iter().for_each(|(_, listener)| _ = listener.end());
            return Err(error);
        }
        for (offer, _) in added.iter().filter(|(offer, _)| offer.device.is_some()) {
            self.shared.placement.expect(&offer.id, PciAddress::new(offer.slot, 0));
        }
        let offers = added.iter().map(|(offer, _)| offer.clone()).collect();
        self.offered.extend(added);
        Ok(offers)
    }

    /// Whether the policy can serve this much RAM.
    pub fn check_fit(&self, memory_bytes: u64) -> Result<(), FitError> {
        let hole = if memory_bytes > 3 * RAM_HOLE { RAM_HOLE } else { 0 };
        self.shared.iommu.check_fit(memory_bytes, memory_bytes.saturating_add(hole))
    }

    fn listen(
        &self,
        iommu_slot: Option<u8>,
        adds_kicker: bool,
        devices: Vec<ProtectedDevice>,
        added: &mut Vec<(Offer, Listener)>,
    ) -> anyhow::Result<()> {
        let serve = |offer: Offer, function, device| {
            let server = |socket| function_server(socket, function, self.shared.clone(), device);
            Listener::start(&offer.socket, server).map(|listener| (offer, listener))
        };
        if let Some(slot) = iommu_slot {
            let offer = self.offer(IOMMU_ID.into(), slot, None)?;
            added.push(serve(offer, Arc::new(VirtioPci::new(self.shared.iommu.clone())), None)?);
        }
        if adds_kicker {
            let queue_sizes = Some(vec![kicker::QUEUE_SIZE; kicker::queues(&self.shared).into()]);
            let offer = Offer { queue_sizes, ..self.offer(KICKER_ID.into(), KICKER_SLOT, None)? };
            let listener = Listener::start(&offer.socket, |socket| {
                kicker::server(socket, self.shared.clone())
            })?;
            added.push((offer, listener));
        }
        for device in devices {
            let slot = device.address.slot();
            let id = device.spec.id.clone().unwrap_or(format!("_vfio{slot}"));
            let offer = self.offer(id, slot, Some(device.spec.path.clone()))?;
            added.push(serve(offer, device.function.clone(), Some(device))?);
        }
        Ok(())
    }

    fn offer(&self, id: String, slot: u8, device: Option<PathBuf>) -> anyhow::Result<Offer> {
        ensure!(self.find(&id).is_none(), "the id {id} is taken; choose another");
        Ok(Offer {
            id,
            socket: self.folder.join(format!("slot{slot}.sock")),
            slot,
            names_slot: self.shared.placement.takes_slots(),
            device,
            queue_sizes: None,
        })
    }

    /// Takes no new connection. The device goes back to the host when the VMM lets go of it.
    pub fn retire(&mut self, id: &str) {
        if let Some(index) = self.offered.iter().position(|(offer, _)| offer.id == id) {
            let (offer, listener) = self.offered.remove(index);
            listener.close();
            self.shared.placement.forget(id);
            self.leaving.push((offer, listener));
        }
    }

    /// Withdraws a function that the VMM failed to add.
    pub fn take_back(&mut self, offer: &Offer) {
        self.retire(&offer.id);
        self.refused_slots.extend(offer.device.is_some().then_some(offer.slot));
    }

    /// Waits for the retired functions to go, except those that the guest or the VMM still has.
    pub fn reap(&mut self, is_still_there: impl Fn(&Offer) -> bool) {
        self.leaving.retain(|(offer, listener)| is_still_there(offer) || !listener.end());
    }

    /// Withdraws all functions, once the VMM has dropped its machine.
    pub fn clear(&mut self) {
        self.leaving.append(&mut self.offered);
        self.reap(|_| false);
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        for offer in self.all() {
            devices::withdraw(&self.shared.iommu, PciAddress::new(offer.slot, 0));
        }
    }
}
