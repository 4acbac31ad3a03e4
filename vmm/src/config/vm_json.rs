//! A tenant's machine in the JSON of cloud-hypervisor's API, as in `vm.create` and `vm.info`.

use anyhow::{Context, ensure};
use ringfence_policies::options::{self, OptionError};
use serde_json::{Value, json};

use super::{Author, DeviceSpec, KeyValues, TenantSpec, balloon};
use crate::host::lease::Taking;

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn read<T: TryFrom<KeyValues, Error = OptionError>>(object: &Value) -> options::Result<T> {
    KeyValues::from_json(object)?.try_into()
}

fn read_list<T: TryFrom<KeyValues, Error = OptionError>>(list: &Value) -> anyhow::Result<Vec<T>> {
    ensure!(list.is_array(), "give a list");
    Ok(items(list).iter().map(read).collect::<Result<_, _>>()?)
}

/// A `DeviceConfig`. The device is protected whatever its `iommu` says.
pub fn device(object: &Value) -> options::Result<DeviceSpec> {
    let device = DeviceSpec { iommu: true, ..read(object)? };
    check_is_ready(&device).map(|()| device)
}

/// A running tenant is confined, and cannot change the host's devices.
pub fn check_is_ready(device: &DeviceSpec) -> options::Result<()> {
    let refusal = "pf= and managed=on need root; give them at launch, or to `ringfence device add`";
    (device.taking == Taking::Nothing).then_some(()).ok_or(OptionError::new(refusal))
}

impl TenantSpec {
    /// This tenant with the machine of a `VmConfig`.
    pub fn with_vm(&self, vm: &Value, author: Author) -> anyhow::Result<Self> {
        let mut spec = self.without_machine(author);
        let fields = vm.as_object().context("a VM must be a JSON object")?;
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            spec.add_json(key, value).with_context(|| key.clone())?;
        }
        Ok(spec)
    }

    fn add_json(&mut self, key: &str, value: &Value) -> anyhow::Result<()> {
        let is_vmms_own = self.author == Author::Vmm;
        match key {
            "cpus" => {
                let counts = json!({ "boot": value["boot_vcpus"], "max": value["max_vcpus"] });
                self.cpus = Some(read(&counts)?);
            }
            "memory" => {
                self.memory = Some(read(value)?);
                self.add_engine_flag("--memory-zone", &value["zones"])?;
            }
            "payload" => {
                let text = |key: &str| value[key].as_str();
                self.kernel = text("kernel").map(Into::into);
                self.initramfs = text("initramfs").map(Into::into);
                self.cmdline = text("cmdline").map(Into::into);
                self.firmware = text("firmware").map(Into::into);
            }
            "disks" => self.disks = read_list(value)?,
            "devices" if is_vmms_own => self.add_engine_flag("--device", value)?,
            "devices" => {
                self.devices = read_list(value)?;
                self.devices.iter().try_for_each(check_is_ready)?;
            }
            "net" => {
                self.net =
                    items(value).iter().map(KeyValues::from_json).collect::<Result<_, _>>()?
            }
            "vsock" => self.vsock = Some(KeyValues::from_json(value)?),
            "balloon" if !is_vmms_own => {
                self.balloon = Some(KeyValues::from_json(value)?.only(&balloon::KEYS).try_into()?)
            }
            "user_devices" => self.add_engine_flag("--user-device", value)?,
            "pvmemcontrol" => self.engine_flags.push("--pvmemcontrol", None),
            _ => self.add_engine_flag(&format!("--{}", key.replace('_', "-")), value)?,
        }
        Ok(())
    }

    /// An object becomes one flag, and a list becomes one flag for each of its objects.
    fn add_engine_flag(&mut self, flag: &str, value: &Value) -> options::Result<()> {
        for object in items(value).iter().chain([value]).filter(|it| it.is_object()) {
            self.engine_flags.push(flag, Some(KeyValues::from_json(object)?));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{EngineName, Shape};

    fn launched() -> TenantSpec {
        let (engine, api_socket) = (Some(EngineName::CloudHypervisor), Some("api".into()));
        TenantSpec { engine, api_socket, ..Default::default() }
    }

    #[test]
    fn the_api_and_the_flags_describe_the_same_machine() {
        let vm = json!({
            "cpus": { "boot_vcpus": 2, "max_vcpus": 4 },
            "memory": { "size": 0, "zones": [{ "id": "a", "size": 1 << 30, "hotplug_size": 1 << 30 }] },
            "payload": { "kernel": "k", "cmdline": "quiet" },
            "platform": { "oem_strings": ["a", "b,c"] },
            "balloon": { "size": 1 << 20, "free_page_reporting": true },
            "disks": [{ "path": "d", "pci_device_id": 3 }],
            "net": [{ "vhost_user": true, "pci_device_id": 5 }],
            "devices": null,
        });
        let words = r#"--cpus boot=2,max=4 --memory size=0 --memory-zone id=a,size=1G,hotplug_size=1G --kernel k --cmdline quiet --platform oem_strings=[a,"b,c"] --balloon size=1M,free_page_reporting=on --disk path=d,pci_device_id=3 --net vhost_user=on,pci_device_id=5"#;
        let mut by_flags = TenantSpec { engine_flags: words.split(' ').collect(), ..launched() };
        by_flags.adopt_engine_flags().unwrap();
        let shape = Shape::of(&launched().with_vm(&vm, Author::ApiClient).unwrap()).unwrap();
        assert_eq!(shape, Shape::of(&by_flags).unwrap());
        assert_eq!((shape.memory_bytes, shape.sizing.vcpus), (1 << 30, 4));
        assert_eq!((&*shape.words, &*shape.used_slots), ("a b,c quiet", &[3, 5][..]));
        assert!(shape.has_server && shape.sizing.balloon.unwrap().free_page_reporting);
    }

    #[test]
    fn a_device_is_protected_or_refused() {
        let usual =
            json!({ "path": "/d", "iommu": false, "pci_segment": 0, "x_exclude_mmap_bars": [] });
        assert!(device(&usual).unwrap().iommu);
        for bad in
            [json!([]), json!({}), json!({ "path": "/d", "pci_segment": 1 }), json!({ "fd": 3 })]
        {
            assert!(device(&bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_a_vm_that_can_have_no_device_keeps_the_stock_balloon() {
        for mergeable in [false, true] {
            let vm = json!({ "memory": { "mergeable": mergeable }, "balloon": { "size": 0 } });
            let spec = launched().with_vm(&vm, Author::ApiClient).unwrap();
            assert_eq!(Shape::of(&spec).unwrap().sizing.balloon.is_some(), !mergeable);
        }
    }
}
