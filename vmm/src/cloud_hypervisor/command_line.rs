//! cloud-hypervisor's command line: the tenant's, with shared memory and our functions.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, ensure};
use ringfence_policies::options::{self, Pair};
use serde_json::{Map, Value, json};

use super::Config;
use super::vm_config::Shape;
use crate::export::Offer;

/// Each passed-on word, with the flag that it belongs to. `--flag=value` comes as two.
fn passed_words(config: &Config) -> Vec<(String, OsString)> {
    let (mut flag, mut words) = (String::new(), Vec::new());
    for word in &config.passed_on {
        match word.to_str().filter(|text| text.starts_with('-')) {
            Some(text) => {
                let (name, value) =
                    text.split_once('=').map_or((text, None), |(n, v)| (n, Some(v)));
                flag = name.into();
                words.extend(
                    [name].into_iter().chain(value).map(|word| (flag.clone(), word.into())),
                );
            }
            None => words.push((flag.clone(), word.clone())),
        }
    }
    words
}

fn has_flag(config: &Config, wanted: &str) -> bool {
    passed_words(config).iter().any(|(flag, _)| flag == wanted)
}

pub fn boots(config: &Config) -> bool {
    config.machine.kernel.is_some() || has_flag(config, "--firmware") || has_flag(config, "--igvm")
}

/// The keys that matter to us, as cloud-hypervisor's API spells them.
fn to_json(text: &str) -> options::Result<Value> {
    let entry = |pair: Pair| {
        Ok(match pair.key {
            "boot" | "max" => (format!("{}_vcpus", pair.key), json!(pair.number(1..=u32::MAX)?)),
            "size" | "hotplug_size" => (pair.key.into(), json!(pair.size()?)),
            "shared" | "mergeable" => (pair.key.into(), json!(pair.toggle()?)),
            "pci_device_id" | "pci_segment" => (pair.key.into(), json!(pair.number(0..=u32::MAX)?)),
            "hotplug_method" if options::same_name(pair.value, "virtio-mem") => {
                (pair.key.into(), json!("VirtioMem"))
            }
            _ => (pair.key.into(), json!(pair.value)),
        })
    };
    options::pairs(text)?
        .into_iter()
        .map(entry)
        .collect::<Result<Map<_, _>, _>>()
        .map(Value::Object)
}

pub fn shape(config: &Config) -> anyhow::Result<Shape> {
    ensure!(
        !has_flag(config, "--restore"),
        "--restore could bring back devices that are not protected; use vm.restore on --api-socket"
    );
    let machine = &config.machine;
    let parsed = |text: &Option<String>| to_json(text.as_deref().unwrap_or_default());
    let mut vm = json!({
        "cpus": parsed(&machine.cpus).context("--cpus")?,
        "memory": parsed(&machine.memory).context("--memory")?,
        "payload": { "cmdline": machine.cmdline },
    });
    let disks = machine.disk.iter().map(|disk| ("--disk".into(), disk.into()));
    let mut by_flag = Map::new();
    for (flag, word) in passed_words(config).into_iter().chain(disks) {
        let values = by_flag.entry(flag.trim_start_matches('-')).or_insert(json!([]));
        // What we cannot read is cloud-hypervisor's to judge.
        let value = word.to_str().filter(|word| *word != flag).and_then(|word| to_json(word).ok());
        values.as_array_mut().into_iter().for_each(|values| values.extend(value.clone()));
    }
    vm["memory"]["zones"] = by_flag.remove("memory-zone").unwrap_or_default();
    vm.as_object_mut().into_iter().for_each(|vm| vm.append(&mut by_flag));
    Ok(Shape::of(&vm))
}

/// We can map only RAM that is shared. A private copy of a file stays one: sharing would write to it.
fn shared(text: &str) -> anyhow::Result<String> {
    let memory = to_json(text)?;
    if memory["size"] == 0 || memory["file"].is_string() || memory["mergeable"] == true {
        return Ok(text.into());
    }
    let mut parts = options::split(text)?;
    parts.retain(|part| !part.starts_with("shared="));
    parts.push("shared=on");
    Ok(parts.join(","))
}

pub fn arguments(
    config: &Config,
    offers: &[Offer],
    api_socket: Option<&Path>,
) -> anyhow::Result<Vec<OsString>> {
    let (machine, mut arguments) = (&config.machine, Vec::<OsString>::new());
    let mut add = |flag: &str, value: Option<OsString>| {
        arguments.extend(value.map(|value| [flag.into(), "=".into(), value].into_iter().collect()));
    };
    // cloud-hypervisor's virtio console would compete with the serial port for the terminal.
    let quiet_console = machine.serial.as_deref() == Some("tty") && !config.standing_in;
    let console = machine.console.clone().or(quiet_console.then(|| "off".into()));
    let memory = match boots(config) {
        true => Some(shared(machine.memory.as_deref().unwrap_or("size=512M"))?),
        false => machine.memory.clone(),
    };
    add("--api-socket", api_socket.map(Into::into));
    add("--kernel", machine.kernel.clone().map(Into::into));
    add("--initramfs", machine.initramfs.clone().map(Into::into));
    for (flag, value) in [
        ("--cmdline", &machine.cmdline),
        ("--cpus", &machine.cpus),
        ("--memory", &memory),
        ("--serial", &machine.serial),
        ("--console", &console),
    ] {
        add(flag, value.clone().map(Into::into));
    }
    machine.disk.iter().for_each(|disk| add("--disk", Some(disk.into())));
    offers.iter().for_each(|offer| add("--user-device", Some(offer.flag_value().into())));
    for (flag, word) in passed_words(config) {
        arguments.push(match word.to_str() {
            Some(zone) if flag == "--memory-zone" && zone != flag => shared(zone)?.into(),
            _ => word,
        });
    }
    Ok(arguments)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::MachineFlags;

    fn config(memory: &str, passed_on: &str) -> Config {
        let machine = MachineFlags { memory: Some(memory.into()), ..Default::default() };
        let passed_on = passed_on.split(' ').map(Into::into).collect();
        Config { machine, passed_on, api_socket: None, standing_in: false }
    }

    #[test]
    fn zones_are_shared_and_counted_and_other_flags_pass_as_they_are() {
        let flags = "--firmware f --memory-zone=id=a,size=1G,shared=off id=b,size=2G --net pci_device_id=15";
        let config = config("size=0", flags);
        let passed = arguments(&config, &[], None).unwrap().join(" ".as_ref());
        let zones = "--memory-zone id=a,size=1G,shared=on id=b,size=2G,shared=on";
        assert_eq!(passed, *format!("--memory=size=0 --firmware f {zones} --net pci_device_id=15"));
        let shape = shape(&config).unwrap();
        assert_eq!((shape.memory_bytes, &shape.used_slots[..]), (3 << 30, &[15][..]));
        shape.check_takes_devices().unwrap();
    }

    #[test]
    fn what_cannot_work_with_a_device_is_named() {
        for (memory, flags, cause) in [
            ("size=1G,hotplug_method=virtio-mem,hotplug_size=1G", "-v", "virtio-mem"),
            ("size=1G,mergeable=on", "-v", "mergeable"),
            ("size=1G", "--balloon size=0", "balloon"),
            ("size=0", "--memory-zone id=a,size=1G,file=/template", "private"),
        ] {
            let error = shape(&config(memory, flags)).unwrap().check_takes_devices().unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
