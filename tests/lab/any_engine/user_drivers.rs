//! Drivers in a guest's user space, through VFIO on top of the frontend.

use ringfence_lab::host::{self, E1000E, EDU, IGB, NVME};
use ringfence_lab::{Direction, Edu, Guest, Launch, MIB, Nic, PAGE, wait_until};

const HUGE_PAGES: u64 = 16;

/// testpmd sends each packet back to where it came from, until `/tmp/enough` exists.
fn start_testpmd(guest: &Guest) {
    let address = guest.sysfs(IGB).rsplit('/').next().unwrap().to_owned();
    guest.sh(&format!("echo {HUGE_PAGES} >/proc/sys/vm/nr_hugepages"));
    guest.sh("mkdir -p /huge /var/run && mount -t hugetlbfs none /huge");
    guest.sh("drivers=$(printf ' -d %s' /usr/lib/*/dpdk/pmds-*/*.so.*.*)");
    let eal = format!("--iova-mode=va -a {address} --no-telemetry $drivers");
    let testpmd = "--forward-mode=5tswap --total-num-mbufs=2048 --no-mlockall";
    guest.sh(&format!(
        "({{ until [ -e /tmp/enough ]; do sleep 0.5; done | dpdk-testpmd {eal} -- {testpmd}; echo ended $?; }} >/tmp/log 2>&1 &)"
    ));
}

fn testpmd_forwards(guest: &Guest) {
    let mac = guest.sh(&format!("cat {}/net/*/address", guest.sysfs(IGB)));
    guest.bind(IGB, "vfio-pci");
    let before = guest.status();
    start_testpmd(guest);
    guest.switch_to("shared");
    let (sender, log) = (Nic::up(guest, E1000E), || guest.sh("cat /tmp/log"));
    guest.sh(&format!("arp -s 10.0.0.3 {mac}; head -c 1000 /dev/urandom >/tmp/sent"));
    wait_until("a datagram comes back whole", || {
        assert!(!guest.try_sh("grep -q ended /tmp/log").0, "{}", log());
        guest.try_sh("socat -t 2 - UDP:10.0.0.3:7 </tmp/sent | cmp - /tmp/sent").0
    });
    sender.down();

    let (code, reports) = host::ringfence(&format!("policy set {} software", guest.name));
    assert!(code != 0 && reports[0]["reason"].as_str().unwrap().contains(IGB), "{reports}");
    let status = guest.status();
    assert_eq!(status.since(&before, "host/refused"), 0);
    assert!(status.count("reachable_bytes") < (2 * HUGE_PAGES + 8) * MIB, "{status:?}");

    guest.sh("touch /tmp/enough; until grep -q ended /tmp/log; do sleep 0.2; done");
    let log = log();
    assert!(log.contains("IOVA mode 'VA'") && log.contains("IOMMU type 1"), "{log}");
    assert!(log.ends_with("ended 0"), "{log}");
    guest.bind(IGB, "igb");
    Nic::up(guest, IGB).assert_carries_data();
}

fn the_nvme_driver_reads_the_disk(guest: &Guest) {
    guest.bind(NVME, "vfio-pci");
    let verify = format!("ringfence host probe {} --verify /tmp/disk 2>&1", guest.sysfs(NVME));
    let same = guest.sh(&format!("seq 50000 | head -c 200000 >/tmp/disk; {verify}"));
    assert_eq!(same, "200000 bytes match");
    let (passed, different) = guest.try_sh(&format!("echo x >>/tmp/disk; {verify}"));
    assert!(!passed && different.contains("block 390 differs"), "{different}");
}

/// By the host kernel's own count. The guest's kernel can still map afterwards.
fn the_hosts_page_tables_stay_bounded(guest: &Guest) {
    let (before, tables_before) = (guest.status(), host::iommu_table_pages());
    let mapped = guest.number(&format!("user-edu {} type1 stride", guest.sysfs(EDU)));
    let (after, made) = (guest.status(), (host::iommu_table_pages() - tables_before) * PAGE);
    assert!(
        (1000..10_000).contains(&mapped) && after.count("limits_hit/page_tables") > 0,
        "{mapped}"
    );
    assert!(
        (mapped * PAGE..=after.since(&before, "page_table_bytes")).contains(&made),
        "{made}: {after:?}"
    );
    assert!(after.count("page_table_bytes") <= after.count("page_table_limit_bytes"));
    let edu = Edu::in_place_of_its_driver(guest, EDU);
    assert!(edu.can_write(&edu.map_new_page()));
}

#[test]
fn a_process_gets_its_device_and_the_device_only_what_it_mapped() {
    let launch = Launch::new("direct-map").set("--initramfs", "/lab/user-drivers.cpio").vcpus(2);
    let launch = launch.flag("--may-trap").device(EDU);
    let guest = launch.boot("ringfence edu");
    guest.load_vfio();
    for policy in ["direct-map", "single-use", "bounce"] {
        guest.switch_to(policy);
        guest.assert_a_process_is_confined(EDU);
        let edu = Edu::in_place_of_its_driver(&guest, EDU);
        let phys = edu.alloc(1);
        assert!(edu.changes(phys, || _ = edu.receive(phys, 8, Direction::FromDevice, 0)));
    }

    guest.bind(EDU, "vfio-pci");
    guest.switch_to("software");
    assert!(!guest.try_sh(&format!("user-edu {} type1 2>&1", guest.sysfs(EDU))).0);
    guest.sh("dmesg | grep 'software policy needs a grant.*switch the tenant'");
    guest.switch_to("shared");
    guest.assert_a_process_is_confined(EDU);
    the_hosts_page_tables_stay_bounded(&guest);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn dpdk_forwards_packets_and_an_nvme_driver_reads() {
        let launch =
            Launch::new("persistent").set("--initramfs", "/lab/user-drivers.cpio").vcpus(2);
        let guest = launch.clone().device(NVME).boot("ringfence");
        guest.load_vfio();
        the_nvme_driver_reads_the_disk(&guest);
        guest.power_off();

        let launch = launch.flag("--may-trap").device(IGB).device(E1000E);
        let guest = launch.boot("ringfence igb e1000e");
        guest.load_vfio();
        testpmd_forwards(&guest);
        guest.power_off();
    }
}
