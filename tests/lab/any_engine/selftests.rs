//! Linux's own tests of network drivers, and fio, under each policy. Only what fails without an
//! IOMMU may fail with one. `make test-selftests` fetches them, with the newest kernel.

use std::collections::BTreeSet;

use ringfence_lab::host::{E1000E, EDU, IGB, NVME, VIRTIO_NET, VMXNET3};
use ringfence_lab::{Disk, Edu, Guest, Launch, MIB};

/// Each with its choice of cases. XDP's take minutes in emulation, so those over IPv6 are left out.
/// `hw/tso.py` needs statistics that no emulated NIC has, but `ping.py` checks TCP data with TSO on.
const SCRIPTS: [(&str, &str); 4] =
    [("ping.py", ""), ("xdp.py", "-T *ipv6 -T *adjst*"), ("hw/csum.py", ""), ("queues.py", "")];
/// All but `software`, which needs a profile of each device.
const POLICIES: [&str; 6] =
    ["bounce", "recycle", "single-use", "shared", "persistent", "direct-map"];

/// `None` is `iommu=off`. Huge pages keep QEMU's NICs from dropping large packets.
fn boot(policy: Option<&str>, is_newest: bool, devices: &[&str], drivers: &str) -> Guest {
    let (kernel, initramfs) = match is_newest {
        true => ("/lab/newest/vmlinuz", "/lab/newest/guest.cpio"),
        false => ("/boot/vmlinux", "/lab/disk-root.cpio"),
    };
    let launch = Launch::new(policy.unwrap_or("direct-map")).vcpus(2);
    let launch = launch.set("--kernel", kernel).set("--initramfs", initramfs);
    let launch = launch.set("--memory", "size=1G,hugepages=on,hugepage_size=1G");
    let launch = launch.with("--disk", "path=/lab/newest/root.img,readonly=on");
    let (key, frontend) = if policy.is_some() { ("", "ringfence") } else { (",iommu=off", "") };
    let launch = devices.iter().fold(launch, |launch, it| launch.device(&format!("{it}{key}")));
    let guest = launch.boot(&format!("{frontend} virtio_blk ext4 {drivers}"));
    guest.sh("modprobe -q crc32c_generic; mount -t ext4 -o ro /dev/vda /mnt");
    guest.sh("for tree in dev proc sys; do mount --bind /$tree /mnt/$tree; done");
    guest.sh("for tree in tmp run; do mount -t tmpfs tmp /mnt/$tree; done");
    guest
}

/// Runs a command with the programs of the newest root.
fn in_root(command: &str) -> String {
    format!("PATH=/usr/sbin:/usr/bin /bin/chroot /mnt sh -ec '{command}'")
}

/// The first NIC is tested. The second one is the remote end, in a network namespace.
fn connect(guest: &Guest, nics: [&str; 2]) {
    let name_of =
        |nic| guest.sh(&format!("ls $(find {}/ -maxdepth 2 -name net)", guest.sysfs(nic)));
    let [near, far] = nics.map(name_of);
    guest.sh(&in_root(&format!("ip netns add far; ip link set {far} netns far")));
    for (enter, nic, host) in [("", &near, 1), ("ip netns exec far", &far, 2)] {
        guest.sh(&in_root(&format!(
            "{enter} sysctl -q net.ipv6.conf.all.keep_addr_on_down=1; {enter} ip link set lo up; \
            {enter} ip addr add 192.0.2.{host}/24 dev {nic}; \
            {enter} ip addr add 2001:db8::{host}/64 dev {nic} nodad; {enter} ip link set {nic} up"
        )));
    }
    guest.sh(&in_root(&format!("ethtool -k {near} | grep \"tcp-segmentation-offload: on\"")));
    guest.sh(&format!("export NETIF={near} REMOTE_TYPE=netns REMOTE_ARGS=far NO_COLOR=1"));
    guest.sh("export LOCAL_V4=192.0.2.1 REMOTE_V4=192.0.2.2");
    guest.sh("export LOCAL_V6=2001:db8::1 REMOTE_V6=2001:db8::2");
}

/// The cases that pass, of those that `choice` picks with the script's own flags.
fn run_script(guest: &Guest, script: &str, choice: &str) -> BTreeSet<String> {
    guest.sh("until ping -c 1 -W 1 192.0.2.2 >/dev/null; do :; done");
    let folder = "/linux/tools/testing/selftests/drivers/net";
    guest.process.send(&in_root(&format!("set -f; python3 {folder}/{script} {choice}")));
    let mut passing = BTreeSet::new();
    // Line by line, so that the harness's deadline is for one case.
    loop {
        let line = guest.process.expect("\n");
        match line.trim().splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["ok", _, case] if !case.contains('#') => _ = passing.insert(case.into()),
            ["@status", _] => return passing,
            _ => {}
        }
    }
}

fn with_connected_guest<T>(
    policy: Option<&str>,
    nic: &str,
    driver: &str,
    steps: impl FnOnce(&Guest) -> T,
) -> T {
    let guest = boot(policy, true, &[nic, E1000E], &format!("{driver} e1000e"));
    connect(&guest, [nic, E1000E]);
    let outcome = steps(&guest);
    guest.power_off();
    outcome
}

fn assert_no_policy_fails_more(nic: &str, driver: &str, policies: &[&str]) {
    let baseline = with_connected_guest(None, nic, driver, |guest| {
        SCRIPTS.map(|(script, choice)| (script, run_script(guest, script, choice)))
    });
    assert!(baseline.iter().all(|(_, cases)| !cases.is_empty()), "{baseline:?}");
    for policy in policies {
        with_connected_guest(Some(policy), nic, driver, |guest| {
            for (script, cases) in &baseline {
                let names = cases.iter().map(|case| case.split_once('.').unwrap().1);
                let choice = String::from_iter(names.map(|name| format!(" -t {name}")));
                assert_eq!(run_script(guest, script, &choice), *cases, "under {policy}");
                // For AF_XDP, virtio_net maps a variable of its module, whose address is not RAM's.
                let may_fail = (*script, nic) == ("queues.py", VIRTIO_NET);
                assert!(
                    may_fail || guest.status().count("guest/failures") == 0,
                    "{script}, {policy}"
                );
            }
        });
    }
}

#[test]
fn igb() {
    assert_no_policy_fails_more(IGB, "igb", &[&POLICIES[..], &["software"]].concat());
}

/// It uses page_pool in this kernel.
#[test]
fn virtio_net() {
    assert_no_policy_fails_more(VIRTIO_NET, "virtio_net", &POLICIES);
}

/// These are the slowest cases, and only a copy could spoil them.
#[test]
fn xdp_grows_and_shrinks_packets_that_were_copied() {
    with_connected_guest(Some("bounce"), VIRTIO_NET, "virtio_net", |guest| {
        assert_eq!(run_script(guest, "xdp.py", "-t *adjst*ipv4").len(), 4);
    });
}

/// Under XDP, its pages are copied both ways.
#[test]
fn vmxnet3() {
    assert_no_policy_fails_more(VMXNET3, "vmxnet3", &POLICIES[..1]);
}

/// Direct I/O from a buffer that is not aligned to a page and from huge pages, and the page cache.
const FIO_JOBS: [&str; 3] = [
    "--name=unaligned --direct=1 --iomem_align=512 --bsrange=4k-1m",
    "--name=huge --direct=1 --iomem=mmaphuge --bssplit=4k/:64k/:128k/:132k/:1m/",
    "--name=cached --direct=0 --end_fsync=1 --bsrange=4k-1m",
];

#[test]
fn fio_verifies_nvme_on_both_kernels() {
    for is_newest in [false, true] {
        for policy in [None].into_iter().chain(POLICIES.map(Some)) {
            let guest = boot(policy, is_newest, &[NVME], "nvme");
            guest.sh("echo 32 >/proc/sys/vm/nr_hugepages");
            // The second namespace has protection information, which Linux edits after its map.
            let [plain, checked] = [4, 32].map(|mib| Disk::of_size(&guest, NVME, mib * MIB).path);
            let fio = "fio --minimal --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
                --ioengine=libaio --iodepth=8 --rw=randwrite";
            // Linux computes that wrongly for an unaligned buffer, with or without an IOMMU.
            for (disk, jobs) in [
                (format!("{plain} --offset=1m --size=2m --loops=8"), &FIO_JOBS[..]),
                (format!("{checked} --size=16m"), &FIO_JOBS[1..]),
            ] {
                jobs.iter().for_each(|job| {
                    _ = guest.sh(&in_root(&format!("{fio} --filename={disk} {job}")))
                });
            }
            assert!(policy.is_none() || guest.status().count("guest/failures") == 0);
            guest.power_off();
        }
    }
}

#[test]
fn the_newest_kernel_allows_on_demand_paging_beside_copies() {
    let guest = boot(Some("bounce"), true, &[EDU], "edu");
    let edu = Edu::imitating(&guest, EDU, "mlx5_core");
    let phys = edu.alloc(1);
    assert!(edu.shares(edu.run("page_in", &[phys]), phys) && !edu.reads_a_neighbour());
    guest.switch_to("bounce,copy=all");
    assert_eq!(edu.try_run("page_in", &[phys]), None, "Linux itself refuses it");
    guest.power_off();
}
