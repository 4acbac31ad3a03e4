//! A tenant's assigned devices and the IOMMU in front of them, whichever engine presents them.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ringfence_backend::iommu::{Endpoint, Iommu, IommuConfig, NO_FAULT_READER, Refusal};
use ringfence_backend::pci::registers::read_u16;
use ringfence_backend::pci::{Irq, PciFunction};
use ringfence_backend::trapped::{TrappedDevice, Traps};
use ringfence_backend::vfio::{self, AssignError, AssignedDevice, Conveyed, OpenGroup};
use ringfence_policies::nic::Profile;
use ringfence_policies::options::format_size;
use ringfence_policies::{Invalidation, OnFault, Trapping};

use crate::config::slots::{PciAddress, Slots};
use crate::config::{Assignment, Checked, DeviceSpec, Sizing, Terms};
use crate::host::lease::BUSY_PATIENCE;
use crate::host::{faults, numa, spare_memory};
use crate::process::outcome::Ending;
use crate::process::rlimits;
use crate::tenant::life::Life;

/// Engines fill the bus from slot 1, so these leave a NIC's name alone when a disk is added.
pub const IOMMU_SLOT: u8 = 15;
const FIRST_DEVICE_SLOT: u8 = 16;
/// The subclass and the base class, in config space.
const CLASS: u16 = 0x0a;

/// Whose PCI bus the devices are on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bus {
    /// The embedded engine's. A group's devices share a slot, so a stock guest sees one group too.
    Own,
    /// Another VMM's. Each device has a slot, and its traps are fixed when it is added.
    Foreign { has_kicker: bool },
}

/// Dropping this stops the device, and unmaps what it could reach.
pub struct ProtectedDevice {
    /// What the guest gets.
    pub function: Arc<dyn PciFunction>,
    pub address: PciAddress,
    pub spec: DeviceSpec,
    pub assigned: Arc<AssignedDevice>,
    iommu: Arc<Iommu>,
}

/// `stock_driver` says when Linux's own driver will unmap, if the guest can use that driver.
pub fn new_iommu(
    Checked { terms, shape, .. }: &Checked,
    stock_driver: Option<Invalidation>,
    life: &Arc<Life>,
) -> anyhow::Result<Arc<Iommu>> {
    let (Terms { policy, limits }, Sizing { vcpus, balloon, hotplug_bytes }) =
        (terms.clone(), shape.sizing);
    let (memlock, events, crash_watcher) =
        (rlimits::memlock(), life.events.clone(), Some(life.crash_watcher()));
    let config = IommuConfig {
        policy,
        limits,
        vcpus,
        stock_driver,
        memlock,
        events,
        crash_watcher,
        balloon,
        hotplug_bytes,
        spare_memory: Some(spare_memory::gauge()),
    };
    let iommu = Arc::new(Iommu::new(config));
    shape.guard_memory(&iommu);
    iommu.start_poller().context("cannot start the poller's thread")?;
    Ok(iommu)
}

fn spec_of<'a>(device: &AssignedDevice, specs: &'a [DeviceSpec]) -> Option<&'a DeviceSpec> {
    specs.iter().find(|spec| spec.path.canonicalize().is_ok_and(|path| path == device.host().path))
}

fn open_groups(paths: &[&Path], assignment: Assignment) -> Result<Vec<OpenGroup>, AssignError> {
    let start = Instant::now();
    loop {
        match vfio::open(paths, assignment.host_iommu, assignment.allowed) {
            Err(AssignError::InUse(_)) if start.elapsed() < BUSY_PATIENCE => {
                std::thread::sleep(Duration::from_millis(50));
            }
            result => return result,
        }
    }
}

/// A group has one address space, so the guest must not get cause to give its devices two.
fn check_groupmates(first: &DeviceSpec, later: &DeviceSpec, bus: Bus) -> anyhow::Result<()> {
    let pair =
        format!("{} shares its IOMMU group with {}", later.path.display(), first.path.display());
    ensure!(first.iommu == later.iommu, "{pair}; give both the same iommu=");
    ensure!(
        later.slot.is_none() || bus != Bus::Own,
        "{pair}, and so its slot; remove its pci_device_id="
    );
    Ok(())
}

/// The endpoint, and the function that the guest gets.
fn endpoint_of(
    iommu: &Arc<Iommu>,
    device: Arc<AssignedDevice>,
    address: PciAddress,
    bus: Bus,
    may_trap: bool,
) -> (Endpoint, Arc<dyn PciFunction>) {
    let mut endpoint =
        Endpoint::new(address.0.into(), device.host().address.clone(), device.clone());
    let [vendor, model] = [0, 2].map(|offset| read_u16(&*device, offset));
    endpoint.model = format!("{vendor:04x}:{model:04x}");
    endpoint.class = read_u16(&*device, CLASS).to_le_bytes()[1];
    let bars = Vec::from_iter(
        device.bars().iter().map(|bar| format!("BAR {} of {}", bar.index, format_size(bar.size))),
    );
    let [msi, msix] = [Irq::Msi, Irq::MsiX].map(|irq| device.irq_count(irq));
    endpoint.resources = format!("{}, {msi} MSI and {msix} MSI-X vectors", bars.join(", "));
    endpoint.numa_node = numa::node_of(&device.host().path);
    let Some(profile) = Profile::find(vendor, model) else { return (endpoint, device) };
    let policy = iommu.policy();
    let wanted = policy.trapping(Some(profile), "").ok().flatten();
    let traps = match bus {
        Bus::Own => Traps::Changeable,
        Bus::Foreign { .. } if may_trap => Traps::Fixed(Some(Trapping::Registers)),
        // A trapped doorbell costs more than two kicks, and cannot be let go when it stops paying.
        // Only that of a receive queue whose every buffer is new is sure to have more maps.
        Bus::Foreign { has_kicker: true } if policy.chooses_doorbells() => {
            let pays = wanted.is_some() && !profile.recycles_receive_pages;
            Traps::Fixed(pays.then_some(Trapping::ReceiveDoorbells))
        }
        Bus::Foreign { .. } => Traps::Fixed(wanted),
    };
    let trapped = Arc::new(TrappedDevice::new(iommu, endpoint.id, device, profile, traps));
    endpoint.trapped = Some(trapped.clone());
    (endpoint, trapped)
}

/// Opens all of the devices or none, and puts them behind the IOMMU. With `conveyed`, it opens nothing.
pub fn open(
    iommu: &Arc<Iommu>,
    specs: &[DeviceSpec],
    slots: &mut Slots,
    bus: Bus,
    assignment: Assignment,
    conveyed: Option<Vec<Conveyed>>,
) -> anyhow::Result<Vec<ProtectedDevice>> {
    let acts_on_faults = iommu.on_fault() != OnFault::Log;
    ensure!(specs.is_empty() || !acts_on_faults || faults::can_be_heard(), NO_FAULT_READER);
    let paths: Vec<_> = specs.iter().map(|spec| spec.path.as_path()).collect();
    let mut protected = Vec::new();
    for group in
        conveyed.map_or_else(|| open_groups(&paths, assignment), |it| vfio::adopt(&paths, it))?
    {
        let (mut endpoints, mut members) = (Vec::new(), Vec::new());
        let mut previous: Option<PciAddress> = None;
        for device in group.devices {
            let name = device.host().address.clone();
            let spec = spec_of(&device, specs)
                .with_context(|| format!("cannot look {name} up in sysfs"))?
                .clone();
            if let Some((_, _, _, first)) = members.first() {
                check_groupmates(first, &spec, bus)?;
            }
            let address = match (spec.slot, previous.filter(|last| last.function() < 7)) {
                (Some(slot), _) => PciAddress::new(slot, 0),
                (None, Some(last)) if bus == Bus::Own => PciAddress(last.0 + 1),
                (None, _) => PciAddress::new(slots.take(FIRST_DEVICE_SLOT)?, 0),
            };
            previous = Some(address);
            let (mut endpoint, function) =
                endpoint_of(iommu, device.clone(), address, bus, assignment.may_trap);
            device.when_unstoppable(|| Ending::Failed.at_once());
            device.check_config_access()?;
            endpoint.hidden = !spec.iommu;
            endpoints.push(endpoint);
            members.push((function, device, address, spec));
        }
        iommu.add_group(group.iommu, endpoints)?;
        protected.extend(members.into_iter().map(|(function, assigned, address, spec)| {
            ProtectedDevice { function, assigned, address, spec, iommu: iommu.clone() }
        }));
    }
    Ok(protected)
}

/// Stops a device and unmaps what it could reach, unless that is done already.
pub fn withdraw(iommu: &Iommu, address: PciAddress) {
    match iommu.remove_endpoint(address.0.into()) {
        Ok(()) | Err(Refusal::NoEndpoint(_)) => {}
        Err(refusal) => log::warn!("a device was removed, but {refusal}"),
    }
}

impl Drop for ProtectedDevice {
    fn drop(&mut self) {
        withdraw(&self.iommu, self.address);
    }
}
