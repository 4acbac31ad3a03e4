//! The checks that every tenant passes, whichever source has described it and whichever engine
//! runs it. They open no device and change nothing.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow, ensure};
use ringfence_backend::iommu::MAX_ENDPOINTS;
use ringfence_backend::vfio::{AssignError, whole_groups};
use ringfence_policies::options::format_size;
use ringfence_policies::{FitError, HostResources, Limits};
use serde_json::{Map, Value, json};

use super::slots::Slots;
use super::spec::keys_in;
use super::{
    Author, DeviceSpec, DiskSpec, EngineName, Pinning, Places, Shape, TenantSpec, Terms, flag,
};
use crate::host::disk::check_each_is_given_once;
use crate::host::lease::Taking;
use crate::host::numa::{self, Cpus};
use crate::host::virtual_functions::VfSettings;
use crate::process::rlimits;

/// Linux's own limit on x86, with the closing NUL.
pub const MAX_CMDLINE: usize = 2048;

/// A spec that has passed the checks. Engines take nothing else.
pub struct Checked {
    pub spec: TenantSpec,
    pub shape: Shape,
    pub terms: Terms,
    pub pinning: Pinning,
    /// Only this module can make the type.
    _seal: (),
}

impl TenantSpec {
    pub fn check(mut self) -> anyhow::Result<Checked> {
        self.refuse_unprotected_devices().context(flag::ENGINE_FLAGS)?;
        let has_use = self.engine_name() != EngineName::External || !self.devices.is_empty();
        ensure!(has_use, "there is nothing to serve; give --device");
        let shape = Shape::of(&self)?;
        let terms = Terms::of(&self, &shape.words)?;
        if self.author == Author::Operator {
            let length = self.cmdline.as_ref().map_or(0, String::len);
            if length >= MAX_CMDLINE {
                let error = anyhow!("it has {length} bytes; keep it under {MAX_CMDLINE}");
                return Err(error.context(flag::CMDLINE));
            }
        } else {
            // cloud-hypervisor's default is iommu=off, so its callers cannot mean to hide the IOMMU.
            self.devices.iter_mut().for_each(|device| device.iommu = true);
        }
        let files = Vec::from_iter(self.disks.iter().filter_map(DiskSpec::file));
        check_each_is_given_once(&files).context(flag::DISK)?;

        let pinning = self.pinning().context(flag::AFFINITY)?;

        let checked = Checked { spec: self, shape, terms, pinning, _seal: () };
        checked.check_balloon().context(flag::BALLOON)?;
        checked.check_devices().context(flag::DEVICE)?;
        checked.check_slots()?;
        checked.check_fit(None)?;
        Ok(checked)
    }

    /// Refuses the flags through which cloud-hypervisor could get a device that nothing protects.
    pub fn refuse_unprotected_devices(&self) -> anyhow::Result<()> {
        let flags = &self.engine_flags;
        flags.check_are_readable()?;
        ensure!(
            !flags.has("--restore"),
            "--restore could bring back devices that are not protected; use vm.restore on --api-socket"
        );
        ensure!(
            !flags.has("--dbus-service-name"),
            "the D-Bus API could add devices that are not protected; use --api-socket"
        );
        ensure!(
            flags.values("--vdpa").all(|device| !device.is_on("iommu")),
            "a vDPA device cannot be behind an IOMMU here; turn its iommu off if it may reach all RAM"
        );
        Ok(())
    }
}

impl Checked {
    /// Whether the guest gets an IOMMU at all.
    pub fn shows_iommu(&self) -> bool {
        self.shape.sizing.balloon.is_some() || self.spec.devices.iter().any(|device| device.iommu)
    }

    /// Counts the host's IOMMU groups that the devices are in.
    fn groups(&self) -> Result<usize, AssignError> {
        // A device that the launch has yet to take counts as a group.
        let (ready, to_take): (Vec<_>, Vec<_>) =
            self.spec.devices.iter().partition(|it| it.taking == Taking::Nothing);
        Ok(whole_groups(&Vec::from_iter(ready.iter().map(|it| &*it.path)))?.len() + to_take.len())
    }

    fn check_balloon(&self) -> anyhow::Result<()> {
        let is_served = self.spec.engine_name() == EngineName::External;
        let ram = if is_served { u64::MAX } else { self.shape.memory_bytes };
        Ok(self.shape.sizing.balloon.map_or(Ok(()), |it| it.check(ram, &self.terms.policy))?)
    }

    fn check_devices(&self) -> anyhow::Result<()> {
        let (devices, policy, mut seen) = (&self.spec.devices, &self.terms.policy, BTreeSet::new());
        let count = devices.len();
        ensure!(count <= MAX_ENDPOINTS, "there are {count}, and a tenant can have {MAX_ENDPOINTS}");
        let mut addresses = Vec::new();
        for device @ DeviceSpec { path, .. } in devices {
            if let Taking::VirtualFunction { pf, settings: VfSettings { mac, vlan, .. } } =
                &device.taking
            {
                let is_repeated = mac.is_set() && addresses.contains(&(pf, mac, vlan));
                ensure!(!is_repeated, "two VFs have mac={mac}; give each its own");
                addresses.push((pf, mac, vlan));
            }
            let is_new =
                !device.is_picked() || seen.insert(path.canonicalize().unwrap_or(path.clone()));
            ensure!(is_new, "{} is given twice; keep one", path.display());
            device.check_allowed_under(policy)?;
        }
        Ok(())
    }

    fn check_slots(&self) -> anyhow::Result<()> {
        let TenantSpec { devices, disks, .. } = &self.spec;
        let named = devices.iter().filter_map(|it| it.slot).chain(self.shape.used_slots.clone());
        let named = Vec::from_iter(named);
        // The embedded engine puts a group's devices into one slot.
        let groups = self.groups().ok().filter(|_| self.spec.engine_name() == EngineName::Embedded);
        // cloud-hypervisor may have its disks on other PCI segments.
        let disks =
            disks.iter().filter(|it| it.written.text("pci_segment").is_none_or(|it| it == "0"));
        let needed =
            groups.unwrap_or(devices.len()) + disks.count() + usize::from(self.shows_iommu());
        let mut slots = Slots::reserving(named.iter().copied())?;
        (named.len()..needed).try_for_each(|_| slots.take(1).map(drop))
    }

    fn check_fit(&self, memlock: Option<u64>) -> Result<(), FitError> {
        if self.spec.devices.is_empty() {
            return Ok(());
        }
        let host = HostResources {
            memlock,
            max_pinned: self.terms.limits.max_pinned,
            mappings: u32::MAX,
            address_spaces: self.groups().unwrap_or(self.spec.devices.len()) as u32,
            address_bits: u64::BITS,
        };
        self.terms.policy.check_fit(&host, self.shape.memory_bytes, self.shape.memory_bytes)
    }

    /// Refuses an `affinity` that names a CPU which this process cannot have.
    pub fn check_cpus(&self) -> anyhow::Result<()> {
        let cpus = Cpus::from_iter(self.pinning.values().flatten().copied());
        if cpus.is_empty() { Ok(()) } else { numa::check_can_run_on(&cpus).context(flag::AFFINITY) }
    }

    /// Why a launch would fail here and now, although nothing is wrong with the tenant itself.
    pub fn passing_obstacles(&self) -> impl Iterator<Item = String> {
        let of_devices = self.groups().err().map(|it| it.to_string());
        let of_takings = self.spec.devices.iter().map(|it| it.taking.check(&it.path));
        let others = of_takings.chain([self.check_cpus()]).filter_map(Result::err);
        of_devices
            .into_iter()
            .chain(others.map(|error| format!("{error:#}")))
            .chain(self.check_fit(rlimits::memlock()).err().map(|it| it.to_string()))
    }

    /// The tenant that would run, in the keys of a tenant file.
    pub fn describe(&self) -> Map<String, Value> {
        let Terms { policy, limits } = &self.terms;
        let complete = TenantSpec {
            name: Some(self.spec.tenant_name()),
            engine: Some(self.spec.engine_name()),
            policy: Some(policy.clone()),
            ..self.spec.clone()
        };
        let keys = keys_in(Places::FILE).map(|key| (key.name.into(), (key.to_json)(&complete)));
        keys.chain([("limits".into(), describe_limits(limits).into())]).collect()
    }
}

pub(super) fn describe_limits(limits: &Limits) -> Option<Value> {
    (*limits != Limits::default()).then(|| {
        json!({
            "max_pinned": limits.max_pinned.map(format_size),
            "on_fault": limits.on_fault.name(),
            "policies": limits.policy_names(),
        })
    })
}

#[test]
fn only_direct_map_may_hide_the_iommu_and_a_fleet_engine_never_does() {
    let check = |policy: &str, author| {
        let engine_flags = ["--device", "path=/d,iommu=off"].into_iter().collect();
        let mut spec =
            TenantSpec { policy: policy.parse().ok(), author, engine_flags, ..Default::default() };
        spec.adopt_engine_flags().and_then(|()| spec.check()).map(|it| it.spec.devices[0].iommu)
    };
    assert!(!check("direct-map", Author::Operator).unwrap());
    assert!(check("persistent", Author::FleetEngine { runs_a_pod: false }).unwrap());
    let error = format!("{:#}", check("persistent", Author::Operator).unwrap_err());
    assert!(error.contains("--policy direct-map"), "{error}");
}
