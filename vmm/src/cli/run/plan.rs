//! A launch's first step, which is all that `--check` takes: it refuses whatever the tenant itself
//! has wrong. It opens no device and changes nothing.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use ringfence_backend::iommu::MAX_ENDPOINTS;
use ringfence_backend::vfio::{AssignError, whole_groups};
use ringfence_policies::options::OptionError;
use ringfence_policies::{FitError, HostResources, Limits};

use super::Run;
use crate::cli::arguments;
use crate::cloud_hypervisor::{self, Binary};
use crate::console::SerialMode;
use crate::disk_file::check_each_is_given_once;
use crate::flags::{Assignment, DeviceFlag, EngineName, MAX_CMDLINE};
use crate::host_config::HostConfig;
use crate::policy_choice::{PolicyChoice, Terms};
use crate::slots::Slots;
use crate::{embedded, rlimits};

pub enum EnginePlan {
    Embedded(Box<embedded::Plan>),
    CloudHypervisor(Binary, Box<cloud_hypervisor::Config>),
}

pub struct Plan {
    pub engine: EnginePlan,
    pub policies: PolicyChoice,
    pub terms: Terms,
    pub devices: Vec<DeviceFlag>,
    pub assignment: Assignment,
    memory_bytes: u64,
    has_balloon: bool,
}

impl Plan {
    /// How many IOMMU groups the devices come to.
    fn groups(&self) -> Result<usize, AssignError> {
        Ok(whole_groups(&Vec::from_iter(self.devices.iter().map(|device| &*device.path)))?.len())
    }

    fn check_fit(&self, memlock: Option<u64>) -> Result<(), FitError> {
        let address_spaces = self.groups().unwrap_or(self.devices.len()) as u32;
        let max_pinned = self.terms.limits.max_pinned;
        let host = HostResources {
            memlock,
            max_pinned,
            mappings: u32::MAX,
            address_spaces,
            address_bits: u64::BITS,
        };
        if self.devices.is_empty() {
            Ok(())
        } else {
            self.terms.policy.check_fit(&host, self.memory_bytes, self.memory_bytes)
        }
    }

    /// `disk_slots` are those that the disks name.
    fn check_devices(&self, disks: usize, disk_slots: Vec<u8>) -> anyhow::Result<()> {
        let (count, mut seen) = (self.devices.len(), BTreeSet::new());
        ensure!(
            count <= MAX_ENDPOINTS,
            "--device: there are {count}, and a tenant can have {MAX_ENDPOINTS}"
        );
        for DeviceFlag { path, .. } in &self.devices {
            let is_new = seen.insert(path.canonicalize().unwrap_or(path.clone()));
            ensure!(is_new, "--device: {} is given twice; keep one", path.display());
        }
        let named =
            Vec::from_iter(self.devices.iter().filter_map(|device| device.slot).chain(disk_slots));
        let of_devices = match self.engine {
            EnginePlan::Embedded(_) => self.groups().unwrap_or(count),
            EnginePlan::CloudHypervisor(..) => count,
        };
        let needed = of_devices
            + disks
            + usize::from(self.has_balloon || self.devices.iter().any(|device| device.iommu));
        let mut slots = Slots::reserving(named.iter().copied())?;
        (named.len()..needed).try_for_each(|_| slots.take(1).map(drop))?;
        Ok(self.check_fit(None)?)
    }

    /// For `--check`, what a launch finds out by going on. What depends on who launches it, and when,
    /// is only a warning.
    pub fn rehearse(&self) -> anyhow::Result<()> {
        if let EnginePlan::Embedded(plan) = &self.engine {
            plan.rehearse_boot()?;
        }
        let obstacles = [
            self.groups().err().map(|it| it.to_string()),
            self.check_fit(rlimits::memlock()).err().map(|it| it.to_string()),
        ];
        obstacles
            .iter()
            .flatten()
            .for_each(|it| log::warn!("here and now, a launch would fail: {it}"));
        Ok(())
    }
}

impl Run {
    /// `limits` are those of the tenant's file.
    pub(super) fn plan(&self, limits: &Limits, host: &HostConfig) -> anyhow::Result<Plan> {
        let policies = PolicyChoice::new(self.protection.policy.as_deref(), limits, host)?;
        let (assignment, own_files) = (self.protection.assignment(host), self.own_files());
        let choose = |words: &str| {
            let terms = policies.for_tenant(words)?;
            let devices =
                DeviceFlag::parse_all(&self.protection.device, &terms.policy, !self.standing_in);
            anyhow::Ok((terms, devices.context("--device")?))
        };
        let length = self.machine.cmdline.as_ref().map_or(0, String::len);
        ensure!(
            length < MAX_CMDLINE || self.standing_in,
            "--cmdline has {length} bytes; keep it under {MAX_CMDLINE}"
        );

        let (engine, (terms, devices), memory_bytes, disk_slots, balloon);
        if self.engine.unwrap_or_default() == EngineName::Embedded {
            self.refuse_other_engines_flags()?;
            let config = embedded::Config::parse(&self.machine)?;
            check_each_is_given_once(&self.machine.disk_requests()).context("--disk")?;
            (terms, devices) = choose(&config.boot.cmdline)?;
            (memory_bytes, disk_slots) =
                (config.memory.size, config.disks.iter().filter_map(|disk| disk.slot).collect());
            balloon = config.balloon;
            engine =
                EnginePlan::Embedded(embedded::Plan::new(config, &devices, &terms.policy)?.into());
        } else {
            let (binary, config) = (Binary::find(host)?, self.for_cloud_hypervisor(assignment));
            binary.become_it_if_only_asked(&self.passed_on)?;
            let shape = config.shape()?;
            (terms, devices) = choose(&shape.words)?;
            config.check(&own_files)?;
            (memory_bytes, disk_slots, balloon) =
                (shape.memory_bytes, shape.used_slots, shape.sizing.balloon);
            engine = EnginePlan::CloudHypervisor(binary, config.into());
        }
        balloon.map_or(Ok(()), |it| it.check(memory_bytes, &terms.policy)).context("--balloon")?;
        if !self.standing_in {
            let serial = SerialMode::parse(self.machine.serial.as_deref()).map_err(Into::into);
            serial.and_then(|serial| serial.check(&own_files)).context("--serial")?;
        }
        let is_heard = match &engine {
            EnginePlan::Embedded(plan) => plan.config.serial != SerialMode::Off,
            EnginePlan::CloudHypervisor(_, config) => config.is_serial_heard(),
        };
        ensure!(
            is_heard || !self.ending.require_exit_code,
            "--require-exit-code has to read the serial port, and cannot in this mode; use --serial file="
        );
        let plan = Plan {
            engine,
            policies,
            terms,
            devices,
            assignment,
            memory_bytes,
            has_balloon: balloon.is_some(),
        };
        plan.check_devices(self.machine.disk.len(), disk_slots).map(|()| plan)
    }

    pub(super) fn for_cloud_hypervisor(&self, assignment: Assignment) -> cloud_hypervisor::Config {
        cloud_hypervisor::Config {
            machine: self.machine.clone(),
            passed_on: self.passed_on.clone(),
            api_socket: self.api_socket.clone(),
            standing_in: self.standing_in,
            runs_a_pod: self.runs_a_pod,
            assignment,
            sandboxed: !self.protection.no_sandbox,
            has_devices: !self.protection.device.is_empty(),
            ..Default::default()
        }
    }

    fn refuse_other_engines_flags(&self) -> anyhow::Result<()> {
        const FIX: &str = "if it is cloud-hypervisor's, add --engine cloud-hypervisor";
        if let Some(first) = self.passed_on.first() {
            let flag = self
                .passed_on
                .iter()
                .find_map(cloud_hypervisor::long_name)
                .map_or(first.to_string_lossy(), Into::into);
            let known = arguments::run_flags();
            let known: Vec<_> = known.iter().map(String::as_str).collect();
            bail!("{}; {FIX}", OptionError::unknown("flag for the embedded engine", &flag, &known));
        }
        if self.api_socket.is_some() {
            bail!("the embedded engine has no --api-socket; add --engine cloud-hypervisor");
        }
        Ok(())
    }
}
