//! `ringfence run --check`: the tenant that would run.

use std::path::PathBuf;

use ringfence_policies::options::{format_duration, format_size};
use serde_json::{Value, json};

use super::Run;
use super::plan::Plan;
use crate::cli::output::table;
use crate::control::{Label, Labels, TenantName};
use crate::flags::DeviceFlag;

impl Run {
    /// In the keys of a tenant file.
    pub(super) fn describe(&self, name: &TenantName, plan: &Plan) -> Value {
        let (policy, limits) = (&plan.terms.policy, &plan.terms.limits);
        let (machine, labels) = (&self.machine, self.protection.label.iter().cloned());
        let text = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        json!({
            "name": name.to_string(),
            "labels": labels.map(|Label { key, value }| (key, value)).collect::<Labels>(),
            "engine": self.engine.unwrap_or_default().name(),
            "policy": policy.to_string(),
            "limits": (*limits != Default::default()).then(|| json!({
                "max_pinned": limits.max_pinned.map(format_size),
                "on_fault": limits.on_fault.name(),
                "policies": limits.policy_names(),
            })),
            "devices": plan.devices.iter().map(DeviceFlag::to_string).collect::<Value>(),
            "may_trap": plan.assignment.may_trap,
            "host_iommu": self.protection.host_iommu.or(Some(plan.assignment.host_iommu).filter(|it| *it != Default::default())).map(|it| it.name()),
            "stop_timeout": self.protection.stop_timeout.map(format_duration),
            "timeout": self.ending.timeout.map(format_duration),
            "no_reboot": self.ending.no_reboot,
            "require_exit_code": self.ending.require_exit_code,
            "kernel": text(&machine.kernel),
            "initramfs": text(&machine.initramfs),
            "cmdline": machine.cmdline,
            "cpus": machine.cpus,
            "memory": machine.memory,
            "balloon": machine.balloon,
            "serial": machine.serial,
            "disks": machine.disk,
            "engine_flags": self.passed_on.iter().map(|word| word.to_string_lossy()).collect::<Value>(),
        })
    }
}

pub(super) fn as_table(tenant: &Value) -> String {
    let is_set = |(_, value): &(_, &Value)| ![json!(null), json!([]), json!({})].contains(value);
    let entries = tenant.as_object().into_iter().flatten().filter(is_set);
    table(entries.map(|(key, value)| {
        vec![key.clone(), value.as_str().map_or(value.to_string(), Into::into)]
    }))
}
