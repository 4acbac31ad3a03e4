//! The life of a tenant.

use std::path::Path;

use ringfence_lab::host::{self, E1000E, EDU, IGB};
use ringfence_lab::{Launch, Nic, wait_until};
use rustix::process::Signal;

#[test]
fn a_guest_reboots_under_traffic() {
    let faults = || host::sh("dmesg | grep -c 'Request device .00:0[34]' || true");
    let guest = Launch::new("persistent").vcpus(2).device(IGB).device(E1000E).boot("");
    // The second way gives the driver no chance to stop its NIC.
    for (address, reboot) in [(E1000E, "reboot -f"), (IGB, "echo b >/proc/sysrq-trigger")] {
        guest.sh("modprobe -a ringfence igb e1000e");
        Nic::up(&guest, address).start_endless_traffic();
        guest.assert_no_kernel_warning();
        // Counted from here: QEMU's e1000e has no working reset, and looks for its last rings.
        let faults_before = faults();
        guest.process.send(reboot);
        guest.log_in("");
        assert_eq!(faults(), faults_before, "a NIC outlived its mappings");
        let status = guest.status();
        assert_eq!((status.count("pinned_bytes"), status.text("policy_in_force")), (0, None));
        assert!(status.text("reason").unwrap().contains("load ringfence.ko"));
    }
    guest.sh("modprobe -a ringfence igb");
    Nic::up(&guest, IGB).assert_carries_data();
    guest.power_off();
}

#[test]
fn a_stopped_or_killed_tenant_frees_its_name_and_device() {
    let launch = Launch::new("direct-map")
        .set("--memory", "size=256M")
        .set("--stop-timeout", "0")
        .device(EDU);
    let socket = format!("/run/ringfence/{}.sock", launch.name());
    let answers = format!("ringfence status {} 2>&1 || true", launch.name());
    for (signal, code) in [(Signal::KILL, None), (Signal::TERM, Some(4))] {
        let mut tenant = launch.spawn();
        wait_until("it answers", || host::sh(&answers).contains("256.0 MiB of 256.0 MiB"));
        tenant.signal(signal);
        assert_eq!(tenant.wait(), code);
        wait_until("the device is free", || !host::is_in_use(EDU));
        assert_eq!(host::pinned_kib(), 0);
        let answer = host::sh(&answers);
        assert!(answer.lines().any(|line| line.starts_with("ended ")), "{answer}");
    }
    assert!(!Path::new(&socket).exists());
}

#[test]
fn name_and_serial_are_optional() {
    let launch = Launch::new("persistent").without("--name").without("--serial");
    let mut tenant = launch.cmdline("rdinit=/bin/poweroff -- -f").spawn();
    let socket = format!("/run/ringfence/tenant-{}.sock", tenant.id());
    wait_until("it has a socket", || Path::new(&socket).exists());
    assert_eq!(tenant.wait(), Some(0));
    assert_eq!(tenant.output(), "");
}
