//! `ringfence host check` and `ringfence device`.

use ringfence_lab::host::{self, E1000E, EDU, EDU_PAIR, IGB};
use ringfence_lab::{Launch, wait_until};
use serde_json::Value;

use crate::bad_input::assert_refused;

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
        "modprobe -a e1000e bridge macvlan",
        &format!("rmmod e1000e; ringfence device bind {E1000E}"),
    );
    let device = |line: &str| {
        let (code, answer) = host::ringfence(&format!("device {line}"));
        (
            code,
            answer[0]["driver"].as_str().or(answer["reason"].as_str()).unwrap_or("none").to_owned(),
        )
    };
    // The host's init has taught vfio-pci its id, so the kernel would choose that again.
    assert_eq!(device("release 0:4.0"), (0, "e1000e".into()));

    let bridged = host::change(
        "ip link add br0 up type bridge; ip link set eth0 master br0 up; ip addr add 192.0.2.1/24 dev br0",
        "ip link del br0",
    );
    let (code, reason) = device("bind eth0");
    assert!(code == 3 && reason.contains("carries the host's routes, through br0"), "{reason}");
    drop(bridged);

    for (uses, cause) in [
        ("ip link set eth0 netns pod", "has an interface in another network namespace"),
        (
            "ip link add link eth0 name own netns pod type macvlan",
            "carries an interface of another",
        ),
    ] {
        let _pod = host::change(
            &format!("ip netns add pod; {uses}"),
            "ip -n pod link del own || ip -n pod link set eth0 netns $$; ip netns del pod",
        );
        let (code, reason) = device(&format!("bind {E1000E}"));
        assert!(code == 3 && reason.contains(cause) && reason.contains("--force"), "{reason}");
    }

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

    let managed = Launch::idle().with("--device", "eth0,managed=on");
    let routed = host::change("ip addr add 192.0.2.1/24 dev eth0", "ip addr flush dev eth0");
    assert_refused(&managed, &[], ["managed=on", "carries the host's routes"]);
    drop(routed);
    let tenant = managed.spawn_in_background();
    assert!(device("release eth0").1.contains(&format!("the tenant {}", managed.name())));
    drop(tenant);
    let lease = format!("/run/ringfence-devices/{E1000E}.lease");
    wait_until("it has gone back", || !std::path::Path::new(&lease).exists());
    assert_eq!(host::sh(&format!("ls {}/net", host::sysfs(E1000E))), "eth0");
}

#[test]
fn a_device_without_a_reset_is_refused_unless_the_host_allows_it() {
    let as_it_comes = ["env", "-u", "RINGFENCE_HOST_CONFIG"];
    for address in [EDU, E1000E] {
        let words = [&format!("{address} has no reset"), "allow_unresettable = true"];
        assert_refused(&Launch::by_default().device(address), &as_it_comes, words);
    }

    let report = host::sh("env -u RINGFENCE_HOST_CONFIG ringfence host check --json || [ $? = 3 ]");
    let report = serde_json::from_str(&report).unwrap();
    let devices = host::ringfence("device list").1;
    for (address, reset, verdict) in
        [(EDU, "none", "failed"), (E1000E, "pm", "failed"), (IGB, "flr", "ok")]
    {
        let device =
            devices.as_array().unwrap().iter().find(|it| it["address"] == address).unwrap();
        assert_eq!(device["reset"], reset);
        assert!(check(&report, &format!("reset of {address}")).starts_with(verdict), "{report}");
    }
}

#[test]
fn a_group_with_a_dummy_host_bridge_launches() {
    let (_unbound, class) =
        (host::unbind(EDU_PAIR[1]), format!("{}/class", host::sysfs(EDU_PAIR[1])));
    let launch = Launch::for_disks().device(EDU_PAIR[0]);
    assert_refused(&launch, &[], [EDU_PAIR[1], "assign the whole group"]);
    let _disguised = host::change(
        &format!("echo 0x060000 >/tmp/class; mount --bind /tmp/class {class}"),
        &format!("umount {class}"),
    );
    let _tenant = launch.spawn_in_background();
    assert_eq!(host::ringfence(&format!("host check {}", EDU_PAIR[0])).0, 0);
    assert!(host::is_in_use(EDU_PAIR[0]));
}

#[test]
fn the_check_explains_memory_that_the_firmware_reserves() {
    let file = format!("{}/iommu_group/reserved_regions", host::sysfs(EDU));
    let script = format!(
        "echo 0x7b000000 0x7b1fffff direct >/tmp/regions; mount --bind /tmp/regions {file}"
    );
    let _reserved = host::change(&script, &format!("umount {file}"));
    let report = host::ringfence(&format!("host check {EDU}")).1;
    assert!(
        check(&report, EDU).starts_with("failed turn off") && report.to_string().contains("RMRR"),
        "{report}"
    );
}
