//! Renders a spec as cloud-hypervisor's command line, with shared memory and ringfence's functions.

use std::path::Path;

use super::consoles;
use super::control::AtPowerOff;
use super::landlock::{Rules, rule};
use super::vm_config::OWN_IOMMU_KEYS;
use crate::config::{EngineFlags, KeyValues, MemorySpec, Shape, TenantSpec};
use crate::engines::vfio_user::Offer;

fn shared(memory: MemorySpec) -> KeyValues {
    if memory.may_be_made_shared() { memory.written.with("shared", "on") } else { memory.written }
}

pub fn render(
    spec: &TenantSpec,
    shape: &Shape,
    offers: &[Offer],
    api_socket: &Path,
) -> EngineFlags {
    let memory = match spec.boots_a_guest() {
        true => Some(shared(spec.memory.clone().unwrap_or_default())),
        false => spec.memory.clone().map(|memory| memory.written),
    };
    let its_balloon = spec.balloon.clone().filter(|_| shape.sizing.balloon.is_none());
    let single = [
        ("--cpus", spec.cpus_with_affinity()),
        ("--memory", memory),
        ("--balloon", its_balloon.map(|balloon| balloon.written.without(&["unpinned"]))),
        ("--vsock", spec.vsock.clone()),
        ("--serial", spec.serial.clone()),
        ("--console", consoles::virtio_console(spec)),
    ];
    let single = single.into_iter().filter_map(|(flag, value)| Some((flag, value?)));
    let disks = spec.disks.iter().map(|disk| ("--disk", disk.written.clone()));
    // A tenant's own user may not set a tap's MTU. Root has done that, and the guest gets the tap's.
    let by_root =
        |net: &KeyValues| if spec.own_user && net.has("tap") { &["mtu"][..] } else { &[] };
    let nets = spec.net.iter().map(|net| ("--net", net.clone().without(by_root(net))));

    let mut flags = EngineFlags::default();
    single.chain(disks).chain(nets).for_each(|(flag, value)| flags.push(flag, Some(value)));
    offers.iter().for_each(|offer| flags.push(&format!("--{}", offer.kind()), Some(offer.keys())));
    flags.append(spec.engine_flags.clone());
    flags.change_values(|flag, keys| match MemorySpec::try_from(keys.clone()) {
        Ok(zone) if flag == "--memory-zone" => shared(zone),
        _ => keys.without(&OWN_IOMMU_KEYS),
    });
    // These values are plain text, so they come after the change of keys.
    flags.push_text("--api-socket", api_socket);
    spec.kernel.iter().for_each(|path| flags.push_text("--kernel", path));
    spec.firmware.iter().for_each(|path| flags.push_text("--firmware", path));
    spec.initramfs.iter().for_each(|path| flags.push_text("--initramfs", path));
    spec.cmdline.iter().for_each(|text| flags.push_text("--cmdline", text));
    flags
}

/// Adds the flags through which ringfence follows the guest's life.
pub fn add_life_flags(
    flags: &mut EngineFlags,
    spec: &TenantSpec,
    at_power_off: AtPowerOff,
    monitor: &Path,
) {
    let wanted =
        [("--pvpanic", spec.boots_a_guest()), ("--no-shutdown", at_power_off != AtPowerOff::Ends)];
    for (flag, is_wanted) in wanted {
        if is_wanted && !flags.has(flag) {
            flags.push(flag, None);
        }
    }
    flags.push(
        "--event-monitor",
        Some(KeyValues::default().with("path", &monitor.to_string_lossy())),
    );
}

/// Turns cloud-hypervisor's Landlock on, unless the tenant has its own. A VM that comes through the
/// API gets its rules there. `folder` is the tenant's.
pub fn add_landlock(
    flags: &mut EngineFlags,
    spec: &TenantSpec,
    rules: Option<&Rules>,
    folder: &Path,
) {
    if !spec.boots_a_guest() {
        return;
    }
    if let Some(rules) = rules.filter(|_| !flags.has("--landlock")) {
        flags.push("--landlock", None);
        // cloud-hypervisor's own rules leave out the files behind an image, and those that a client adds.
        if spec.api_socket.is_some() || spec.disks.iter().any(|it| it.written.has("backing_files"))
        {
            rules.each().for_each(|rule| flags.push("--landlock-rules", Some(rule)));
        }
    }
    if flags.has("--landlock") {
        // cloud-hypervisor's rules also leave out a tap that exists already, and newer files to boot from.
        let taps = (!spec.net.is_empty()).then_some(Path::new("/sys/devices/virtual/net"));
        for path in taps.into_iter().chain(spec.is_only_client().then_some(folder)) {
            flags.push("--landlock-rules", Some(rule(path, "r")));
        }
        flags.push("--landlock-rules", Some(rule(&super::freezer::workplace(folder), "rw")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Checked, EngineName};

    fn checked(flags: &str) -> anyhow::Result<Checked> {
        let (engine, engine_flags) =
            (Some(EngineName::CloudHypervisor), flags.split(' ').collect());
        let mut spec = TenantSpec { engine, engine_flags, ..Default::default() };
        spec.adopt_engine_flags().and_then(|()| spec.check())
    }

    fn rendered(Checked { spec, shape, .. }: &Checked) -> String {
        let words = render(spec, shape, &[], "s".as_ref()).words().join(" ".as_ref());
        words.into_string().unwrap().replace(" --api-socket=s", "")
    }

    #[test]
    fn zones_are_shared_and_counted_and_other_flags_pass_as_they_are() {
        let zones = "--memory-zone=id=a,size=1G,shared=off id=b,size=2G";
        let vm =
            checked(&format!("--memory 0 --firmware f {zones} --net pci_device_id=15")).unwrap();
        let zones = "--memory-zone=id=a,size=1G,shared=on id=b,size=2G,shared=on";
        assert_eq!(
            rendered(&vm),
            format!("--memory=size=0 --net=pci_device_id=15 {zones} --firmware=f")
        );
        assert_eq!((vm.shape.memory_bytes, &*vm.shape.used_slots), (3 << 30, &[15][..]));
        vm.shape.check_takes_devices().unwrap();
    }

    #[test]
    fn a_value_never_becomes_a_flag_and_there_is_no_second_iommu() {
        let flags =
            r#"--watchdog=--device=path=/d --platform iommu_segments=[0,1],oem_strings=[a,"b,c"]"#;
        let vm = checked(&format!("{flags} --cmdline iommu=pt")).unwrap();
        let passed =
            r#"--watchdog=--device=path=/d --platform oem_strings=[a,"b,c"] --cmdline=iommu=pt"#;
        assert_eq!((&*rendered(&vm), &*vm.shape.words), (passed, "a b,c iommu=pt"));
        assert!(checked("--vdpa path=/v,iommu=on").is_err());
    }

    #[test]
    fn only_a_vm_whose_memory_nothing_else_can_pin_gets_the_stock_balloon() {
        for (flags, is_ours) in [
            ("--fs socket=s", false),
            ("--device /d", true),
            ("--memory 1G,hugepages=on", true),
            ("--net vhost_user=on,socket=s", true),
        ] {
            let vm = checked(&format!("--firmware f --balloon 0 {flags}")).unwrap();
            assert_eq!(rendered(&vm).contains("--balloon=size=0"), !is_ours, "{flags}");
            assert_eq!(vm.shape.sizing.balloon.is_some(), is_ours);
        }
    }

    #[test]
    fn what_cannot_work_with_a_device_is_named() {
        for (flags, cause) in [
            ("--memory 1G,hotplug_method=virtio-mem,hotplug_size=1G", "virtio-mem"),
            ("--memory 1G,mergeable=on", "mergeable"),
            ("--pvmemcontrol", "pvmemcontrol"),
            ("--memory 0 --memory-zone id=a,size=1G,file=/template", "private"),
        ] {
            let error = checked(flags).unwrap().shape.check_takes_devices().unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
