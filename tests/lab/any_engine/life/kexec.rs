//! A new kernel that finds its devices as the last one left them.

use ringfence_lab::host::{E1000E, EDU, IGB, NVME};
use ringfence_lab::{Disk, Edu, Guest, Launch, Nic, wait_until};

const LEFT_OVER: &str = "may be left from an earlier driver";

fn boot_busy(launch: Launch) -> Guest {
    let guest = launch.set("--memory", "size=768M").device(IGB).device(NVME);
    let guest = guest.boot("ringfence igb nvme");
    keep_busy(&guest);
    guest
}

fn keep_busy(guest: &Guest) {
    let nic = Nic::up(guest, IGB);
    // A NIC that has run out of buffers meanwhile would not go back to its ring.
    nic.change("ethtool -G $nic rx 4096");
    nic.have_peer_ping(true);
    nic.start_endless_traffic();
    Disk::of(guest, NVME).start_endless_reads();
    guest.assert_no_kernel_warning();
}

pub fn load_kernel(guest: &Guest, how: &str) {
    guest.sh(&format!(
        "/bin/kexec -s {how} /bin/bzImage --initrd /bin/guest.cpio --append \"$(sed s/crashkernel=[^\\ ]*// /proc/cmdline)\""
    ));
}

fn assert_next_kernel_works(guest: &Guest) {
    guest.log_in("ringfence igb nvme");
    let nic = Nic::up(guest, IGB);
    nic.have_peer_ping(false);
    nic.assert_carries_data();
    Disk::of(guest, NVME).assert_carries_data();
    assert_eq!(guest.status().count("faults"), 0);
}

mod long {
    use super::*;

    #[test]
    fn kdump_saves_its_dump_and_the_old_ring_is_charged_to_nobody() {
        let guest =
            boot_busy(super::super::launch("persistent,on_fault=stop").cmdline("crashkernel=256M"));
        load_kernel(&guest, "-p");
        guest.process.send("echo c >/proc/sysrq-trigger");
        assert_next_kernel_works(&guest);
        assert!(guest.process.errors().contains(LEFT_OVER), "the NIC did not go back to its ring");

        let disk = Disk::of(&guest, NVME);
        guest.sh("head -c 524288 /proc/vmcore >/tmp/dump && grep -q OSRELEASE= /tmp/dump");
        disk.write("/tmp/dump");
        guest.sh(&format!("{} | cmp - /tmp/dump", disk.read_back()));
        assert_eq!(
            (guest.status().text("guest_state"), guest.status().count("crashes")),
            (Some("crashed"), 1)
        );
        guest.assert_no_kernel_warning();
        guest.process.send("poweroff -f");
        assert_eq!({ guest }.process.wait(), Some(1));
    }

    #[test]
    fn kexec_reboot_and_power_off_with_traffic_and_disk_reads() {
        let guest = boot_busy(super::super::launch("bounce,on_fault=stop"));
        for (policy, command) in
            [("bounce", "/bin/kexec -e"), ("shared", "reboot -f"), ("direct-map", "/bin/kexec -e")]
        {
            guest.switch_to(&format!("{policy},on_fault=stop"));
            if command.contains("kexec") {
                load_kernel(&guest, "-l");
            }
            guest.process.send(command);
            assert_next_kernel_works(&guest);
            keep_busy(&guest);
        }
        Nic::up(&guest, IGB).have_peer_ping(false);
        guest.power_off();
    }

    #[test]
    fn a_weakly_reset_nic_costs_neither_the_next_boot_nor_the_next_tenant() {
        let launch = || Launch::new("single-use,on_fault=stop").device(E1000E).device(EDU);
        let start = |guest: &Guest| {
            let nic = Nic::up(guest, E1000E);
            nic.assert_carries_data();
            nic.have_peer_ping(true);
            assert_eq!(guest.status().count("faults"), 0);
        };
        let first = launch().boot("ringfence e1000e");
        start(&first);
        first.process.send("echo b >/proc/sysrq-trigger");
        first.log_in("ringfence e1000e");
        start(&first);
        assert!(first.process.errors().contains(LEFT_OVER));
        drop(first);

        let mut next = launch().boot("ringfence e1000e edu");
        start(&next);
        assert!(next.process.errors().contains(LEFT_OVER));
        Nic::up(&next, E1000E).have_peer_ping(false);
        // The control: the grace ends.
        let stray = Edu::of(&next, EDU).line("zero", &[1 << 31]);
        next.process.send(&format!("while sleep 1; do {stray}; done"));
        wait_until("a fault is charged", || next.process.errors().contains("has on_fault=stop"));
        assert_eq!(next.process.wait(), Some(1));
    }
}
