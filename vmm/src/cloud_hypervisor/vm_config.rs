//! Reading and changing a VM's configuration, in the JSON of cloud-hypervisor's API.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use ringfence_backend::iommu::Iommu;
use serde_json::{Value, json};

use crate::balloon::SERVER_MAY_PIN;
use crate::export::Offer;
use crate::flags::{DEFAULT_MEMORY, DeviceFlag};
use crate::protected::Sizing;

const FOREIGN_DMA: &str = "a device that ringfence does not protect may have all RAM pinned";

/// What we need to know of a VM before it gets a device.
#[derive(Default)]
pub struct Shape {
    pub sizing: Sizing,
    pub memory_bytes: u64,
    pub used_slots: Vec<u8>,
    /// Where the tenant may name its policy.
    pub words: String,
    obstacle: Option<&'static str>,
    /// Whether a device that is not ours may have all RAM pinned.
    has_foreign_dma: bool,
    /// Of vhost-user. That of a shared folder does not count, because it drives no hardware.
    pub has_server: bool,
    has_huge_pages: bool,
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Of a node of the device tree, on the first segment.
fn slot_of(node: &Value) -> Option<u8> {
    u8::from_str_radix(node["pci_bdf"].as_str()?.strip_prefix("0000:00:")?.get(..2)?, 16).ok()
}

/// From the answer to `vm.info`.
pub fn slots_by_id(info: &Value) -> BTreeMap<String, u8> {
    let nodes = info["device_tree"].as_object().into_iter().flatten();
    nodes.filter_map(|(id, node)| Some((id.clone(), slot_of(node)?))).collect()
}

/// The slots on the first segment that anything in here names or has.
pub fn slots_in(value: &Value) -> Vec<u8> {
    let named =
        value["pci_device_id"].as_u64().filter(|_| value["pci_segment"].as_u64().unwrap_or(0) == 0);
    let children =
        value.as_object().into_iter().flat_map(|fields| fields.values()).chain(items(value));
    let own = named.and_then(|slot| slot.try_into().ok()).into_iter().chain(slot_of(value));
    own.chain(children.flat_map(slots_in)).collect()
}

fn is_private_file(zone: &Value) -> bool {
    zone["file"].is_string() && zone["shared"] != true
}

fn obstacle(vm: &Value) -> Option<&'static str> {
    let (memory, zones) = (&vm["memory"], items(&vm["memory"]["zones"]));
    let anywhere = |holds: fn(&Value) -> bool| holds(memory) || zones.iter().any(holds);
    if memory["hotplug_method"] == "VirtioMem" && anywhere(|part| !part["hotplug_size"].is_null()) {
        Some("virtio-mem cannot tell us which RAM is plugged; use hotplug_method=acpi")
    } else if !vm["balloon"].is_null() || !vm["pvmemcontrol"].is_null() {
        Some(
            "cloud-hypervisor's own balloon or pvmemcontrol would replace pages that the device still has mapped; remove it",
        )
    } else if anywhere(|part| part["mergeable"] == true) {
        Some("mergeable memory cannot be shared with us; turn it off")
    } else if zones.iter().any(is_private_file) {
        Some("a private copy of a file cannot be shared with us; make that memory zone shared")
    } else {
        None
    }
}

impl Shape {
    pub fn of(vm: &Value) -> Self {
        let vcpus = ["boot_vcpus", "max_vcpus"].map(|key| vm["cpus"][key].as_u64().unwrap_or(1));
        let zones = items(&vm["memory"]["zones"]);
        let sum_of_zones = |key, first| {
            zones.iter().filter_map(|zone| zone[key].as_u64()).fold(first, u64::saturating_add)
        };
        let has_any = |key: &str| !items(&vm[key]).is_empty();
        let mut may_be_served = items(&vm["disks"]).iter().chain(items(&vm["net"]));
        let size = vm["memory"]["size"].as_u64().unwrap_or(DEFAULT_MEMORY);
        let words = items(&vm["platform"]["oem_strings"]).iter().chain([&vm["payload"]["cmdline"]]);
        Self {
            sizing: Sizing {
                vcpus: vcpus[0].max(vcpus[1]).try_into().unwrap_or(u16::MAX),
                balloon: None,
                hotplug_bytes: sum_of_zones(
                    "hotplug_size",
                    vm["memory"]["hotplug_size"].as_u64().unwrap_or(0),
                ),
            },
            has_foreign_dma: ["devices", "vdpa", "user_devices"].into_iter().any(has_any),
            has_server: has_any("generic_vhost_user")
                || may_be_served.any(|it| it["vhost_user"] == true),
            has_huge_pages: zones.iter().chain([&vm["memory"]]).any(|it| it["hugepages"] == true),
            memory_bytes: sum_of_zones("size", size),
            used_slots: slots_in(vm),
            words: words.filter_map(Value::as_str).collect::<Vec<_>>().join(" "),
            obstacle: obstacle(vm),
        }
    }

    /// Of the one device that a request such as `vm.add-disk` brings.
    pub fn of_addition(action: &str, device: &Value) -> Self {
        let key = match action {
            "vm.add-disk" | "vm.add-net" => "disks",
            "vm.add-vdpa" | "vm.add-user-device" => "vdpa",
            "vm.add-generic-vhost-user" => "generic_vhost_user",
            _ => return Self::default(),
        };
        Self::of(&json!({ key: [device] }))
    }

    /// Call it before the VM has these devices. Pages that one of them has pinned must not go back.
    pub fn guard_memory(&self, iommu: &Iommu) {
        if self.has_foreign_dma {
            iommu.keep_all_memory(FOREIGN_DMA);
        }
        if self.has_server {
            iommu.doubt_memory(Some(SERVER_MAY_PIN));
        }
    }

    /// cloud-hypervisor's own balloon would free such memory regardless.
    pub fn has_memory_to_guard(&self) -> bool {
        self.has_foreign_dma || self.has_server || self.has_huge_pages
    }

    /// Whether ringfence can give the VM a balloon in the place of cloud-hypervisor's.
    pub fn can_share_memory(&self) -> bool {
        self.obstacle.is_none()
    }

    pub fn check_takes_devices(&self) -> anyhow::Result<()> {
        match self.obstacle {
            Some(obstacle) => bail!("this VM cannot have an assigned device: {obstacle}"),
            None => Ok(()),
        }
    }
}

/// Shares what can be shared, so that a device can be added at any time.
pub fn share_memory(vm: &mut Value) {
    fn share(part: &mut Value) {
        if part.is_object()
            && part["size"] != 0
            && part["mergeable"] != true
            && !is_private_file(part)
        {
            part["shared"] = json!(true);
        }
    }
    if vm["memory"].is_null() {
        vm["memory"] = json!({ "size": DEFAULT_MEMORY });
    }
    share(&mut vm["memory"]);
    let zones = vm.pointer_mut("/memory/zones").and_then(Value::as_array_mut);
    zones.into_iter().flatten().for_each(share);
}

/// Turns cloud-hypervisor's own virtio-iommu off. Its driver would claim ours too.
pub fn remove_own_iommu(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| key != "iommu" && key != "iommu_segments");
            fields.values_mut().for_each(remove_own_iommu);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_own_iommu),
        _ => {}
    }
}

/// Without the IOMMU that it asks for, such a device's hardware would reach all RAM.
pub fn check_vdpa(device: &Value) -> anyhow::Result<()> {
    ensure!(
        device["iommu"] != true,
        "a vDPA device cannot be behind an IOMMU here; turn its iommu off if it may reach all RAM"
    );
    Ok(())
}

/// A `DeviceConfig`. It is protected whatever its `iommu` says.
pub fn device_flag(device: &Value) -> anyhow::Result<DeviceFlag> {
    for (key, value) in device.as_object().context("a device must be a JSON object")? {
        let unset = value.is_null() || *value == 0 && key == "pci_segment" || *value == json!([]);
        let known = ["path", "iommu", "id", "pci_device_id"].contains(&key.as_str());
        ensure!(unset || known, "a protected device cannot have {key}; remove it");
    }
    let slot = match &device["pci_device_id"] {
        Value::Null => None,
        slot => {
            let slot = slot.as_u64().filter(|slot| (1..32).contains(slot));
            Some(slot.context("pci_device_id must be from 1 to 31")? as u8)
        }
    };
    let path = device["path"].as_str().context("a device needs its path in sysfs")?;
    let path = crate::host::device::locate(path).map_err(anyhow::Error::msg)?;
    Ok(DeviceFlag { path, iommu: true, slot, id: device["id"].as_str().map(Into::into) })
}

/// A `UserDeviceConfig`.
pub fn user_device(offer: &Offer) -> Value {
    json!({ "socket": offer.socket.to_string_lossy(), "id": offer.id, "pci_device_id": offer.named_slot() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_file_is_never_shared_for_writing() {
        let zones = json!([{ "size": 1 }, { "size": 1, "file": "/template", "shared": false }]);
        let mut vm = json!({ "memory": { "size": 0, "zones": zones } });
        share_memory(&mut vm);
        let shared: Vec<_> =
            items(&vm["memory"]["zones"]).iter().map(|zone| &zone["shared"]).collect();
        assert_eq!(shared, [true, false]);
    }

    #[test]
    fn a_device_is_protected_or_refused() {
        let usual =
            json!({ "path": "/d", "iommu": false, "pci_segment": 0, "x_exclude_mmap_bars": [] });
        assert!(device_flag(&usual).unwrap().iommu);
        for device in
            [json!([]), json!({}), json!({ "path": "/d", "pci_segment": 1 }), json!({ "fd": 3 })]
        {
            assert!(device_flag(&device).is_err(), "{device}");
        }
    }
}
