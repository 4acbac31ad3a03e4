//! `run --check`, against the launch whose first step it is.

use std::fs;

use crate::fleet::Fleet;

#[test]
fn what_a_launch_refuses_at_once_the_check_refuses_in_the_same_words() {
    let fleet = Fleet::new();
    let many = |count| String::from_iter((0..count).map(|bus| format!(" --device {bus:x}:1f.6")));
    for (flags, cause) in [
        (" --disk absent.img".into(), "cannot open absent.img"),
        (" --device fe:00.0 0000:FE:00.0".into(), "is given twice"),
        (many(40), "there are 40, and a tenant can have 32"),
        (many(31), "slots are full"),
        (" --device 03:00.8".into(), "is no PCI address"),
        (format!(" --cmdline {}", "x".repeat(3000)), "has 3000 bytes"),
        (
            " --device fe:00.0 --policy direct-map,max_pinned=256M --memory 2G".into(),
            "max_pinned is 256M",
        ),
        (" --serial file=absent/log".into(), "there is no such folder"),
        (" --serial file=root.img".into(), "name another file"),
        (" --initramfs absent".into(), "check the path"),
    ] {
        for engine in ["embedded", "cloud-hypervisor"] {
            let line = format!("run --engine {engine} --kernel vmlinux{flags}");
            let checked = fleet.run(&format!("{line} --check"));
            assert!(checked.0 == 1 && checked.1.contains(cause), "{line}: {checked:?}");
            assert_eq!(fleet.run(&line), checked);
        }
    }
}

#[test]
fn it_shows_what_the_host_adds_and_warns_of_a_device_that_is_not_there() {
    let fleet = Fleet::new();
    fs::write(fleet.path("host.toml"), "version = '1'\nmay-trap = true\nHost_IOMMU = 'type1'")
        .unwrap();
    let line =
        "run --check --kernel vmlinux --memory 1.5G --cpus 2 --disk root.img --device fe:1f.6";
    let (code, tenant) = fleet.json(line);
    assert_eq!((code, &tenant["may_trap"]), (0, &true.into()));
    assert_eq!(
        ["host_iommu", "memory", "cpus"].map(|key| &tenant[key]),
        ["type1", "size=1536M", "boot=2"]
    );
    assert!(
        fleet
            .run(line)
            .1
            .contains("a launch would fail: /sys/bus/pci/devices/0000:fe:1f.6 is not a PCI device")
    );
}

#[test]
fn a_file_full_of_labels_is_read_and_shown() {
    let fleet = Fleet::new();
    let labels = String::from_iter((0..85_000).map(|number| format!("k{number}=1\n")));
    let _tenant = fleet.launch("t1", &format!("[labels]\n{labels}"));
    assert_eq!(fleet.run("status t1").1.matches("\nlabel ").count(), 85_000);
}
