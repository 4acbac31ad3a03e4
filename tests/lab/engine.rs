//! The embedded engine's machine, and the life of a tenant.

use std::path::Path;

use ringfence_lab::host::{self, E1000E, EDU, EDU_PAIR, IGB};
use ringfence_lab::{Edu, Launch, MIB, Nic, wait_until};
use rustix::process::Signal;

#[test]
fn a_bzimage_boots_with_several_vcpus_on_huge_pages() {
    let pool = "/sys/kernel/mm/hugepages/hugepages-2048kB";
    let _reserved = host::change(
        &format!("echo 128 >{pool}/nr_hugepages"),
        &format!("echo 0 >{pool}/nr_hugepages"),
    );
    let guest = Launch::new("direct-map")
        .set("--kernel", "/boot/bzImage")
        .set("--memory", "size=256M,hugepages=on,hugepage_size=2M")
        .vcpus(3)
        .device(EDU)
        .boot("ringfence edu");
    assert_eq!(guest.number("nproc"), 3);
    assert_eq!(host::sh(&format!("cat {pool}/free_hugepages")), "0");
    let edu = Edu::of(&guest, EDU);
    assert!(edu.can_write(&edu.map_new_page()));
    guest.power_off();
}

#[test]
fn ram_above_4_gib_serves_wide_and_narrow_devices() {
    let guest =
        Launch::new("persistent").set("--memory", "size=5G").device(EDU).boot("ringfence edu");
    assert!(guest.number("awk '/MemTotal/ { print $2 }' /proc/meminfo") > 4700 << 10);
    let edu = Edu::of(&guest, EDU);
    for bits in [48, 32] {
        edu.run("mask", &[bits]);
        let buffer = edu.map_new_page();
        assert!(buffer.phys >= 1 << 32 && buffer.address < 1 << bits, "{buffer:x?}");
        assert!(edu.can_write(&buffer));
    }
    guest.power_off();
}

#[test]
fn intx_and_msi_reach_both_functions_of_a_group() {
    let launch = Launch::new("persistent").device(EDU_PAIR[0]).device(EDU_PAIR[1]);
    let guest = launch.boot("ringfence edu");
    let [first, second] = EDU_PAIR.map(|address| Edu::of(&guest, address));
    for edu in [&first, &second] {
        for msi in [0, 1, 0] {
            assert_eq!(edu.run("interrupts", &[msi, 5]), 5, "msi={msi}");
        }
    }
    // The host cannot tell the two apart, and the guest is told so.
    assert_eq!(guest.number("ls /sys/kernel/iommu_groups | wc -l"), 1);
    assert!(second.can_write(&first.map_new_page()));
    guest.power_off();
}

#[test]
fn without_an_iommu_the_data_path_never_leaves_the_kernel() {
    let guest = Launch::new("direct-map").device(&format!("{IGB},iommu=off")).boot("igb");
    assert_eq!(
        guest.sh("ls /sys/bus/virtio/devices; ls /sys/firmware/acpi/tables | grep -c VIOT; true"),
        "0"
    );
    let nic = Nic::up(&guest, IGB);
    nic.assert_carries_data();
    assert_eq!(guest.status().count("pinned_bytes"), 512 * MIB);
    assert!(guest.sh(&format!("grep {}-TxRx /proc/interrupts", nic.interface)).contains("MSIX"));

    let counter = format!("cat /sys/kernel/debug/kvm/{}-*/mmio_exits", guest.process.id());
    let (exits, packets) = (host::sh(&counter), nic.packets());
    assert_ne!(exits, "0", "MSI-X set-up traps, so this counter can move");
    nic.receive(4 * MIB);
    assert!(nic.packets() > packets + 2000);
    assert_eq!(host::sh(&counter), exits);
    guest.power_off();
}

#[test]
fn a_guest_reboots_under_traffic() {
    let faults = "dmesg | grep -c 'Request device .00:0[34]' || true";
    let faults_before = host::sh(faults);
    let guest = Launch::new("persistent").vcpus(2).device(IGB).device(E1000E).boot("ringfence");
    // The second way gives the driver no chance to stop its NIC.
    for (address, reboot) in [(E1000E, "reboot -f"), (IGB, "echo b >/proc/sysrq-trigger")] {
        guest.sh("modprobe -a igb e1000e");
        Nic::up(&guest, address).start_endless_traffic();
        guest.assert_no_kernel_warning();
        guest.process.send(reboot);
        guest.log_in("");
        let status = guest.status();
        assert_eq!((status.count("pinned_bytes"), status.text("policy_in_force")), (0, None));
        assert!(status.text("reason").unwrap().contains("load ringfence.ko"));
        guest.sh("modprobe ringfence");
    }
    guest.sh("modprobe igb");
    Nic::up(&guest, IGB).assert_carries_data();
    guest.power_off();
    assert_eq!(host::sh(faults), faults_before, "a NIC outlived its mappings");
}

#[test]
fn a_stopped_or_killed_tenant_frees_its_name_and_device() {
    let launch = Launch::new("direct-map").set("--memory", "size=256M").device(EDU);
    let socket = format!("/run/ringfence/{}.sock", launch.name());
    let answers = format!("ringfence status {} 2>&1 || true", launch.name());
    for (signal, code) in [(Signal::KILL, None), (Signal::TERM, Some(0))] {
        let mut tenant = launch.spawn();
        wait_until("it answers", || host::sh(&answers).contains("256.0 MiB of 256.0 MiB"));
        tenant.signal(signal);
        assert_eq!(tenant.wait(), code);
        assert!(host::sh(&answers).contains("no tenant called"));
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
    assert_eq!(tenant.output() + &tenant.errors(), "");
}
