//! The frontend's balloon, beside `virtio_balloon`.

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{
    Cgroup, Guest, Launch, MIB, REPORTING, as_on_stock, assert_becomes, wait_until,
};

use crate::any_engine::density::resize;

/// With a device, so that the balloon is the frontend's on both engines.
fn with_memory(size: &str) -> Launch {
    Launch::by_default().set("--memory", &format!("size={size}")).device(EDU)
}

fn vmstat(guest: &Guest, name: &str) -> u64 {
    guest.number(&format!("awk '$1 == \"{name}\" {{ print $2 }}' /proc/vmstat"))
}

#[test]
fn a_guest_whose_memory_is_mostly_movable_shrinks() {
    let lost = as_on_stock(&with_memory("512M").cmdline("movablecore=320M"), |launch| {
        let guest = launch.boot("ringfence");
        let total = guest.total_mib();
        guest.resize(256);
        guest.use_memory("file", 32);
        let lost = total - guest.total_mib();
        guest.power_off();
        lost
    });
    assert_eq!(lost, 256);
}

mod long {
    use super::*;

    #[test]
    fn a_large_movable_guest_shrinks_and_boots_again() {
        as_on_stock(&with_memory("1G").cmdline("movablecore=640M"), |launch| {
            let guest = launch.boot("ringfence");
            guest.resize(512);
            guest.process.send("reboot -f");
            guest.log_in("ringfence");
            wait_until("it has shrunk again", || guest.total_mib() < 512);
            guest.use_memory("file", 100);
            guest.power_off();
        });
    }

    #[test]
    fn a_balloon_that_yields_grants_one_large_allocation() {
        let launch = with_memory("512M").set("--balloon", "size=300M,deflate_on_oom=on");
        let (is_granted, _) = as_on_stock(&launch, |launch| {
            let guest = launch.boot("ringfence");
            guest.resize(212);
            let is_granted = guest.try_sh("dd if=/dev/zero of=/dev/null bs=250M count=1 2>&1").0;
            (is_granted, guest.total_mib() > 400)
        });
        assert!(is_granted);
    }

    #[test]
    fn its_pages_move_out_of_memory_that_goes_offline() {
        let launch = with_memory("1G").cmdline("movablecore=640M");
        let outcome = as_on_stock(&launch, |launch| {
            let guest = launch.boot("ringfence");
            guest.resize(768);
            guest.use_checked_memory(8);
            let blocks = "/sys/devices/system/memory/memory[3-6]/online";
            let went_offline = guest.try_sh(&format!("echo 0 | tee {blocks} 2>&1")).0;
            guest.sh(&format!("echo 1 | tee {blocks}"));
            let has_moved = vmstat(&guest, "balloon_migrate") > 0;
            guest.resize(1024);
            guest.use_memory("file", 600);
            guest.assert_memory_is_intact();
            let held = vmstat(&guest, "balloon_inflate") - vmstat(&guest, "balloon_deflate");
            guest.power_off();
            (went_offline, has_moved, held)
        });
        assert_eq!(outcome, (true, true, 0));
    }

    #[test]
    fn the_kernel_of_kdump_keeps_its_memory() {
        let launch = with_memory("1G").set("--initramfs", "/lab/life.cpio");
        let outcome = as_on_stock(&launch.cmdline("crashkernel=256M"), |launch| {
            let guest = launch.boot("ringfence");
            guest.resize(768);
            crate::any_engine::life::kexec::load_kernel(&guest, "-p");
            guest.process.send("echo c >/proc/sysrq-trigger");
            guest.log_in("");
            let total = guest.total_mib();
            // Debian leaves Linux's balloon out of kdump's initramfs. The frontend has to be there.
            if !guest.is_stock {
                guest.sh("modprobe ringfence; sleep 10");
            }
            let runs = guest.try_sh("dd if=/dev/zero of=/dev/null bs=64M count=1 2>&1").0;
            (total - guest.total_mib(), runs)
        });
        assert_eq!(outcome, (0, true));
    }

    #[test]
    fn a_sleep_brings_no_reported_page_back() {
        // QEMU frees nothing beside a device.
        let launch = Launch::by_default().set("--memory", "size=2G").set("--balloon", REPORTING);
        for launch in [launch.clone().on_stock(), launch.device(EDU)] {
            let cgroup = Cgroup::new("sleeper");
            let guest = cgroup.boot(&launch, "ringfence");
            guest.use_memory("freed", 300);
            guest.free_memory("freed");
            wait_until("the guest has reported", || cgroup.used_mib() < 300);
            let peak = cgroup.count("memory.peak", "");
            guest.nap();
            assert!(cgroup.count("memory.peak", "") < peak + 64 * MIB);
            guest.use_memory("again", 300);
            guest.free_memory("again");
            wait_until("it still reports", || cgroup.used_mib() < 300);
            guest.power_off();
        }
    }

    #[test]
    fn huge_pages_stay_the_guests_own() {
        let pool = "/sys/kernel/mm/hugepages/hugepages-2048kB";
        let _reserved = host::change(
            &format!("echo 256 >{pool}/nr_hugepages"),
            &format!("echo 0 >{pool}/nr_hugepages"),
        );
        let launch = with_memory("512M,hugepages=on,hugepage_size=2M").set("--balloon", REPORTING);
        let guest = launch.boot("ringfence");
        guest.use_memory("freed", 300);
        guest.free_memory("freed");
        let (code, reason) = resize(&guest, "256M");
        assert!(code == 3 && reason.contains("huge pages stay reserved"), "{code} {reason}");
        let count = |name| host::sh(&format!("sleep 3; cat {pool}/{name}_hugepages"));
        assert_eq!(count("free"), count("resv"), "another tenant could take the difference");
        guest.use_memory("again", 300);
        guest.power_off();
    }

    #[test]
    fn memory_that_was_only_read_is_not_taken_for_resident() {
        let cgroup = Cgroup::new("reader");
        let guest = cgroup.boot(&with_memory("1G"), "ringfence");
        // The segment of /proc/kcore with the size of the RAM from 1 MiB on.
        let segment = "od -A n -t u8 -w56 -j 64 -N 1120 /proc/kcore | \
            awk '$5 > 9e8 && $5 < 2e9 && $4 == 1048576 { printf \"skip=%.0f\", $2 / 4096 }'";
        guest.sh(&format!("dd if=/proc/kcore of=/dev/null bs=4K count=230000 $({segment}) 2>&1"));
        // Shared RAM gets a page of its own at a read.
        let used = cgroup.used_mib();
        assert_becomes("the account agrees", true, || guest.resident_mib().abs_diff(used) < 64);
        if used < 450 {
            cgroup.set("memory.max", "450M");
            assert!(guest.forecast("direct-map").contains("the cgroup /reader has"));
            assert_eq!(host::ringfence(&format!("policy set {} direct-map", guest.name)).0, 3);
        }
        guest.power_off();
    }
}
