//! cloud-hypervisor's command line: the tenant's, with shared memory and our functions.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, ensure};
use ringfence_policies::options::{self, Pair};
use serde_json::{Map, Value, json};

use super::landlock::{Rules, rule_flag};
use super::vm_config::{self, Shape};
use super::{AtPowerOff, Config, consoles};
use crate::export::Offer;

/// A passed-on word: a flag, one of its values, or both as `--flag=value`.
pub struct Word<'a> {
    pub whole: &'a OsString,
    pub flag: &'a str,
    /// The end of the word.
    pub value: Option<&'a str>,
}

pub fn passed_words(config: &Config) -> impl Iterator<Item = Word<'_>> {
    let mut flag = "";
    config.passed_on.iter().map(move |whole| {
        let mut value = whole.to_str();
        if let Some(text) = value.filter(|text| text.starts_with('-')) {
            (flag, value) =
                text.split_once('=').map_or((text, None), |(flag, rest)| (flag, Some(rest)));
        }
        Word { whole, flag, value }
    })
}

pub fn has_flag(config: &Config, wanted: &str) -> bool {
    passed_words(config).any(|word| word.flag == wanted)
}

pub fn boots(config: &Config) -> bool {
    config.machine.kernel.is_some() || has_flag(config, "--firmware") || has_flag(config, "--igvm")
}

/// The keys that matter to us, as cloud-hypervisor's API spells them.
pub fn to_json(text: &str) -> options::Result<Value> {
    let entry = |pair: Pair| {
        Ok(match pair.key {
            "boot" | "max" => (format!("{}_vcpus", pair.key), json!(pair.number(1..=u32::MAX)?)),
            "size" | "hotplug_size" => (pair.key.into(), json!(pair.size()?)),
            "shared" | "mergeable" | "hugepages" | "iommu" | "readonly" | "direct"
            | "vhost_user" | "sparse" | "discard_writes" => {
                (pair.key.into(), json!(pair.toggle()?))
            }
            "oem_strings" => {
                let strings = options::split(pair.value.trim_matches(['[', ']']))?;
                (pair.key.into(), strings.iter().map(|text| text.trim_matches('"')).collect())
            }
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

/// The value of `key` in each value of this flag.
pub fn passed_values(config: &Config, flag: &str, key: &str) -> Vec<String> {
    let words = passed_words(config).filter(|word| word.flag == flag);
    words.filter_map(|word| value_in(word.value?, key)).collect()
}

pub fn value_in(text: &str, key: &str) -> Option<String> {
    options::pairs(text).ok()?.iter().find(|pair| pair.key == key).map(|pair| pair.value.into())
}

/// Removes a flag that has one value, and returns that.
pub fn take_flag(config: &mut Config, flag: &str) -> Option<String> {
    let value =
        passed_words(config).filter(|word| word.flag == flag).find_map(|word| word.value)?.into();
    config.passed_on = passed_words(config)
        .filter(|word| word.flag != flag)
        .map(|word| word.whole.clone())
        .collect();
    Some(value)
}

/// The paths that the operator has opened to cloud-hypervisor.
pub fn landlock_paths(config: &Config) -> Vec<String> {
    passed_values(config, "--landlock-rules", "path")
}

/// Each value of this flag. What we cannot read is cloud-hypervisor's to judge.
pub fn values_of(config: &Config, flag: &str) -> impl Iterator<Item = Value> {
    let words = passed_words(config).filter(move |word| word.flag == flag);
    words.filter_map(|word| to_json(word.value?).ok())
}

/// What matters to us of the VM, as a `VmConfig`.
pub fn vm_of(config: &Config) -> anyhow::Result<Value> {
    ensure!(
        !has_flag(config, "--restore"),
        "--restore could bring back devices that are not protected; use vm.restore on --api-socket"
    );
    ensure!(
        !has_flag(config, "--dbus-service-name"),
        "the D-Bus API could add devices that are not protected; use --api-socket"
    );
    let machine = &config.machine;
    let values = |flag| values_of(config, flag);
    let parsed = |text: &Option<String>| to_json(text.as_deref().unwrap_or_default());
    let all = passed_words(config).filter_map(|word| word.value);
    let all = all.chain(machine.disk.iter().map(String::as_str));
    let mut vm = json!({
        "cpus": parsed(&machine.cpus).context("--cpus")?,
        "memory": parsed(&machine.memory).context("--memory")?,
        "payload": { "cmdline": machine.cmdline },
        "platform": values("--platform").next(),
        "vdpa": values("--vdpa").collect::<Value>(),
        "disks": machine.disk.iter().filter_map(|text| to_json(text).ok()).collect::<Value>(),
        "net": values("--net").collect::<Value>(),
        "generic_vhost_user": passed_words(config).filter(|word| word.flag == "--generic-vhost-user").map(|_| true).collect::<Value>(),
        "user_devices": values("--user-device").collect::<Value>(),
        "pvmemcontrol": has_flag(config, "--pvmemcontrol").then_some(true),
        "anything_with_a_slot": all.filter_map(|text| to_json(text).ok()).collect::<Value>(),
    });
    vm["memory"]["zones"] = values("--memory-zone").collect();
    values("--vdpa").try_for_each(|device| vm_config::check_vdpa(&device))?;
    Ok(vm)
}

pub fn shape(config: &Config) -> anyhow::Result<Shape> {
    let mut shape = Shape::of(&vm_of(config)?);
    // A VM that can never get a device keeps cloud-hypervisor's balloon, which needs no frontend.
    let needs_ours =
        config.has_devices || config.api_socket.is_some() || shape.has_memory_to_guard();
    if boots(config) && shape.can_share_memory() && needs_ours {
        shape.sizing.balloon = config.machine.balloon()?;
    }
    Ok(shape)
}

/// What has no such key stays as it was typed.
fn without_keys(text: &str, keys: &[&str]) -> String {
    let has_key = |part: &&str| part.split_once('=').is_some_and(|(key, _)| keys.contains(&key));
    match options::split(text) {
        Ok(parts) if parts.iter().any(has_key) => {
            parts.into_iter().filter(|part| !has_key(part)).collect::<Vec<_>>().join(",")
        }
        _ => text.into(),
    }
}

/// As `vm_config::remove_own_iommu`.
fn without_own_iommu(text: &str) -> String {
    without_keys(text, &["iommu", "iommu_segments"])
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
    shape: &Shape,
    offers: &[Offer],
    api_socket: &Path,
) -> anyhow::Result<Vec<OsString>> {
    let (machine, mut arguments) = (&config.machine, Vec::<OsString>::new());
    let mut add = |flag: &str, value: Option<OsString>| {
        arguments.extend(value.map(|value| [flag.into(), "=".into(), value].into_iter().collect()));
    };
    let console = consoles::virtio_console(config).as_deref().map(without_own_iommu);
    let memory = match boots(config) {
        true => Some(shared(machine.memory.as_deref().unwrap_or("size=512M"))?),
        false => machine.memory.clone(),
    };
    let its_balloon = machine.balloon.as_deref().filter(|_| shape.sizing.balloon.is_none());
    let its_balloon = its_balloon.map(|text| without_keys(text, &["unpinned"]));
    add("--api-socket", Some(api_socket.into()));
    add("--kernel", machine.kernel.clone().map(Into::into));
    add("--initramfs", machine.initramfs.clone().map(Into::into));
    for (flag, value) in [
        ("--cmdline", &machine.cmdline),
        ("--cpus", &machine.cpus),
        ("--memory", &memory),
        ("--balloon", &its_balloon),
        ("--serial", &machine.serial),
        ("--console", &console),
    ] {
        add(flag, value.clone().map(Into::into));
    }
    machine.disk.iter().for_each(|disk| add("--disk", Some(without_own_iommu(disk).into())));
    offers.iter().for_each(|offer| add("--user-device", Some(offer.flag_value().into())));
    for Word { whole, flag, value } in passed_words(config) {
        let start = whole.to_str().zip(value).and_then(|(whole, value)| whole.strip_suffix(value));
        arguments.push(match start.zip(value) {
            Some((start, zone)) if flag == "--memory-zone" => {
                format!("{start}{}", shared(zone)?).into()
            }
            Some((start, value)) => format!("{start}{}", without_own_iommu(value)).into(),
            None => whole.clone(),
        });
    }
    Ok(arguments)
}

/// v51 takes each flag only once, with all its values. These are the lists that ringfence adds to.
pub fn with_lists_joined(mut arguments: Vec<OsString>) -> Vec<OsString> {
    for list in ["--disk", "--user-device", "--landlock-rules"] {
        let all = Config { passed_on: std::mem::take(&mut arguments), ..Config::default() };
        let mut values = Vec::new();
        for Word { whole, flag, value } in passed_words(&all) {
            match value {
                None if *whole == list => {}
                // On its own, a value with a hyphen would become a flag.
                Some(value) if flag == list && !value.starts_with('-') => values.push(value.into()),
                _ => arguments.push(whole.clone()),
            }
        }
        if !values.is_empty() {
            arguments.extend([list.into()].into_iter().chain(values));
        }
    }
    arguments
}

/// Those by which ringfence follows the guest's life.
pub fn life_flags(config: &Config, monitor: &Path) -> Vec<OsString> {
    let wanted = [
        ("--pvpanic", boots(config)),
        ("--no-shutdown", config.at_power_off() != AtPowerOff::Ends),
    ];
    let missing =
        wanted.into_iter().filter(|(flag, is_wanted)| *is_wanted && !has_flag(config, flag));
    let monitor = format!("--event-monitor=path=\"{}\"", monitor.display());
    missing.map(|(flag, _)| flag.into()).chain([monitor.into()]).collect()
}

/// What cloud-hypervisor's own rules leave out: a tap that exists already, and the tenant's folder,
/// which may have newer files to boot from.
pub fn missing_landlock_rules(config: &Config, folder: &Path) -> Vec<OsString> {
    let taps = has_flag(config, "--net").then_some(Path::new("/sys/devices/virtual/net"));
    let paths = taps.into_iter().chain(config.is_only_client().then_some(folder));
    paths.map(|path| rule_flag(path, "r").into()).collect()
}

/// None if the tenant has its own, or if its VM comes through the API.
pub fn landlock_flags(config: &Config, rules: &Rules) -> Vec<OsString> {
    if !boots(config) || has_flag(config, "--landlock") {
        return Vec::new();
    }
    // cloud-hypervisor's own rules leave out the files behind an image.
    let has_backing_files = config.machine.disk.iter().any(|disk| disk.contains("backing_files"));
    let flags = rules.flags(config.api_socket.is_some() || has_backing_files);
    flags.into_iter().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::MachineFlags;

    fn arguments(config: &Config) -> Vec<OsString> {
        super::arguments(config, &shape(config).unwrap(), &[], "s".as_ref()).unwrap()
    }

    fn config(memory: &str, passed_on: &str) -> Config {
        let machine = MachineFlags { memory: Some(memory.into()), ..Default::default() };
        let passed_on = passed_on.split(' ').map(Into::into).collect();
        Config { machine, passed_on, ..Default::default() }
    }

    #[test]
    fn zones_are_shared_and_counted_and_other_flags_pass_as_they_are() {
        let flags = "--firmware f --memory-zone=id=a,size=1G,shared=off id=b,size=2G --net pci_device_id=15";
        let config = config("size=0", flags);
        let passed = arguments(&config)[1..].join(" ".as_ref());
        let zones = "--memory-zone=id=a,size=1G,shared=on id=b,size=2G,shared=on";
        assert_eq!(passed, *format!("--memory=size=0 --firmware f {zones} --net pci_device_id=15"));
        let shape = shape(&config).unwrap();
        assert_eq!(shape.memory_bytes, 3 << 30);
        assert!(shape.used_slots.contains(&15));
        shape.check_takes_devices().unwrap();
    }

    #[test]
    fn a_value_never_becomes_a_flag_and_there_is_no_second_iommu() {
        let flags =
            r#"--watchdog=--device=path=/d --platform iommu_segments=[0,1],oem_strings=[a,"b,c"]"#;
        let config = config("size=0", flags);
        let passed = ["--watchdog=--device=path=/d", "--platform", r#"oem_strings=[a,"b,c"]"#];
        assert_eq!(arguments(&config)[2..], passed);
        assert_eq!(shape(&config).unwrap().words, "a b,c");
        assert!(shape(&self::config("size=0", "--vdpa path=/v,iommu=on")).is_err());
    }

    #[test]
    fn only_a_vm_whose_memory_nothing_else_can_pin_gets_the_stock_balloon() {
        for (has_devices, memory, flags, is_ours) in [
            (false, "size=1G", "--fs socket=s", false),
            (true, "size=1G", "-v", true),
            (false, "size=1G,hugepages=on", "-v", true),
            (false, "size=1G", "--net vhost_user=on,socket=s", true),
        ] {
            let mut config =
                Config { has_devices, ..config(memory, &format!("--firmware f {flags}")) };
            config.machine.balloon = Some("size=0".into());
            assert_eq!(
                arguments(&config).contains(&"--balloon=size=0".into()),
                !is_ours,
                "{flags}"
            );
            assert_eq!(shape(&config).unwrap().sizing.balloon.is_some(), is_ours);
        }
    }

    #[test]
    fn an_old_version_gets_each_list_once() {
        let given =
            "--user-device=a=1 --disk=b=2 -v --user-device c=3 d=4 --disk=--device=e --net f";
        let joined = with_lists_joined(given.split(' ').map(Into::into).collect());
        let expected = "-v --disk=--device=e --net f --disk b=2 --user-device a=1 c=3 d=4";
        assert_eq!(joined.join(" ".as_ref()), expected);
    }

    #[test]
    fn a_disks_switches_are_read_as_the_api_has_them() {
        let disk = to_json("path=d,direct=on,readonly=off").unwrap();
        assert_eq!(disk, json!({ "path": "d", "direct": true, "readonly": false }));
    }

    #[test]
    fn what_cannot_work_with_a_device_is_named() {
        for (memory, flags, cause) in [
            ("size=1G,hotplug_method=virtio-mem,hotplug_size=1G", "-v", "virtio-mem"),
            ("size=1G,mergeable=on", "-v", "mergeable"),
            ("size=1G", "--pvmemcontrol", "pvmemcontrol"),
            ("size=0", "--memory-zone id=a,size=1G,file=/template", "private"),
        ] {
            let error = shape(&config(memory, flags)).unwrap().check_takes_devices().unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
