//! `ringfence host check` and `ringfence device`.

use ringfence_lab::host::{self, E1000E, EDU, EDU_PAIR};
use ringfence_lab::{Launch, wait_until};
use serde_json::Value;

/// The verdict and the fix.
pub fn check(report: &Value, name: &str) -> String {
    let check = report.as_array().unwrap().iter().find(|check| check["check"] == name).unwrap();
    format!("{} {}", check["verdict"].as_str().unwrap(), check["fix"].as_str().unwrap_or_default())
}

#[test]
fn the_check_passes_here_and_has_a_fix_for_what_is_taken_away() {
    assert_eq!(host::ringfence("host check").0, 0);
    let _unbound = host::unbind(EDU_PAIR[1]);
    let as_nobody =
        "prlimit --memlock=65536 setpriv --reuid=65534 ringfence host check --json || [ $? = 3 ]";
    let report = serde_json::from_str(&host::sh(as_nobody)).unwrap();
    for (name, expected) in [
        ("KVM", "failed add this user to the kvm group"),
        ("IOMMU", "ok"),
        ("memlock limit", "failed raise it"),
        ("fault reports", "warning systemctl enable"),
        (EDU, "failed ringfence device bind --owner"),
        (EDU_PAIR[0], "failed ringfence device bind 0000:00:07.1"),
    ] {
        assert!(check(&report, name).starts_with(expected), "{name}: {report}");
    }
}

#[test]
fn a_nic_goes_to_vfio_and_back_unless_the_host_or_a_tenant_needs_it() {
    let _loaded = host::change(
        "modprobe -a e1000e bridge",
        &format!("rmmod e1000e; ringfence device bind {E1000E}"),
    );
    let device = |line: &str| {
        let (code, answer) = host::ringfence(&format!("device {line}"));
        (
            code,
            answer[0]["driver"].as_str().or(answer["reason"].as_str()).unwrap_or("none").to_owned(),
        )
    };
    // The host's init has taught vfio-pci these ids, so the kernel would choose it again.
    host::sh("echo 8086 10d3 >/sys/bus/pci/drivers/vfio-pci/remove_id");
    assert_eq!(device("release 0:4.0"), (0, "e1000e".into()));

    let bridged = host::change(
        "ip link add br0 up type bridge; ip link set eth0 master br0 up; ip addr add 192.0.2.1/24 dev br0",
        "ip link del br0",
    );
    let (code, reason) = device("bind eth0");
    assert!(code == 3 && reason.contains("carries the host's routes, through br0"), "{reason}");
    drop(bridged);

    // The second device cannot be given to any driver.
    let _blocked = host::change(
        &format!("mount --bind -o ro /etc/passwd {}/driver_override", host::sysfs(EDU)),
        &format!("umount {}/driver_override", host::sysfs(EDU)),
    );
    let unbound = host::unbind(EDU);
    assert_eq!(device(&format!("bind eth0 {EDU}")).0, 1);
    drop(unbound);
    assert_eq!(device("list").0, 0);
    assert_eq!(
        host::sh(&format!("ls {}/net", host::sysfs(E1000E))),
        "eth0",
        "a half-done change stayed"
    );

    assert_eq!(device("bind eth0"), (0, "vfio-pci".into()));
    let tenant = Launch::new("persistent").with("--device", "eth0").spawn();
    wait_until("the tenant has it", || host::sh("ringfence list || true").contains("blocked"));
    assert_eq!(device("release eth0").0, 3);
    drop(tenant);
    wait_until("it is free", || !host::is_in_use(E1000E));
    assert_eq!(device("release eth0"), (0, "e1000e".into()));
}
