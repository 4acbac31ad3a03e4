//! Suspend and hibernation.

use ringfence_lab::host::{self, AHCI, EDU, IGB, NVME};
use ringfence_lab::{Buffer, Direction, Disk, Edu, Guest, Launch, MIB, Nic, PAGE, wait_until};
use ringfence_policies::POLICIES;

use crate::any_engine::fault_matrix::{inside_the_guest, manuals_cells, patient};

/// What a driver keeps through a sleep.
struct Kept<'a> {
    edu: Edu<'a>,
    buffer: Buffer,
    /// Its address, and its physical one.
    coherent: (u64, u64),
}

impl<'a> Kept<'a> {
    fn by(guest: &'a Guest) -> Self {
        let edu = Edu::with_copies(guest, EDU);
        let buffer = edu.map(edu.alloc(1), 64, Direction::FromDevice);
        let coherent = (edu.run("coherent", &[]), edu.run("coherent_phys", &[]));
        Self { edu, buffer, coherent }
    }

    #[track_caller]
    fn assert_works_and_goes(self) {
        let Self { edu, buffer, coherent: (address, phys) } = self;
        assert!(edu.receives(&buffer, true) && edu.shares(address, phys));
        edu.unmap(&buffer);
        edu.run("free_coherent", &[]);
        assert!(!edu.write_lands(address, phys));
    }
}

#[test]
fn a_guest_wakes_with_its_traffic_its_disk_and_its_buffers() {
    let launch = Launch::new("persistent").set("--initramfs", "/lab/devices.cpio").vcpus(2);
    let guest = launch.device(IGB).device(NVME).device(AHCI).device(EDU).boot("ringfence igb edu");
    // Linux's NVMe driver keeps its queues frozen through a suspend, which lockdep reports.
    let has_lockdep = guest.try_sh("[ -e /proc/lockdep ]").0;
    let (disk, drivers) = if has_lockdep { (AHCI, "ahci sd_mod") } else { (NVME, "nvme") };
    guest.sh(&format!("modprobe -a {drivers}"));
    let (nic, disk, kept) = (Nic::up(&guest, IGB), Disk::of(&guest, disk), Kept::by(&guest));
    // More than the host lists in one reply.
    kept.edu.run("hold", &[kept.edu.alloc(300), 300]);
    let conversation = nic.start_conversation();
    disk.start_endless_reads();
    guest.nap();
    conversation.assert_goes_past(conversation.heard());
    conversation.assert_ends_whole();
    disk.assert_carries_data();
    guest.sh("[ ! -s /tmp/wrong ]");
    kept.assert_works_and_goes();
    guest.switch_to("bounce");
    assert_eq!(guest.status().count("host/refused"), 0);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn every_policy_protects_as_before_after_a_sleep() {
        let launch = Launch::by_default().flag("--may-trap").device(IGB).device(EDU);
        let guest = launch.boot("ringfence igb edu");
        let nic = Nic::up(&guest, IGB);
        for policy in POLICIES.iter().map(|it| it.name) {
            guest.switch_to(&patient(policy));
            let kept = Kept::by(&guest);
            guest.nap();
            nic.change("true");
            nic.assert_carries_data();
            kept.assert_works_and_goes();
            let edu = Edu::of(&guest, EDU);
            assert_eq!(inside_the_guest(&edu, false), manuals_cells(policy)[..7], "{policy}");
        }
        guest.power_off();
    }

    #[test]
    fn status_says_that_a_guest_is_asleep_and_no_switch_starts() {
        let guest = Launch::by_default().device(EDU).boot("ringfence edu");
        Kept::by(&guest);
        guest.sh("echo 3600 >/sys/module/suspend/parameters/pm_test_delay");
        guest.process.send("echo devices >/sys/power/pm_test; echo freeze >/sys/power/state");
        wait_until("it sleeps", || guest.status().text("reason") == Some("the guest is asleep"));
        assert_eq!(guest.forecast("persistent"), "the guest is asleep");
        assert_eq!(guest.status().count("reachable_bytes"), 0);
    }

    /// The image goes to a disk behind the IOMMU, and a new boot reads it from there.
    fn hibernate(guest: &Guest, meanwhile: impl FnOnce()) {
        let swap = || Disk::of_size(guest, AHCI, 512 * MIB).path;
        let point_at = |path: &str| format!("cat /sys/block/{}/dev >/sys/power/resume", &path[5..]);
        let path = swap();
        guest.sh(&format!("mkswap {path} && swapon {path} && {}", point_at(&path)));
        let boots = || guest.process.output().matches("lab guest ready").count();
        let before = boots();
        guest.process.send("echo reboot >/sys/power/disk; echo disk >/sys/power/state");
        wait_until("it reboots", || boots() > before);
        meanwhile();
        guest.log_in("ringfence ahci sd_mod");
        // The answer is that of the line that hibernated.
        guest.sh(&point_at(&swap()));
        guest.sh(&format!("swapoff {path}"));
    }

    #[test]
    fn a_hibernated_guest_wakes_under_the_policy_that_it_finds() {
        let launch = super::super::launch("persistent").device(IGB).device(AHCI).device(EDU);
        let guest = launch.boot("ringfence igb ahci sd_mod edu");
        let (nic, kept) = (Nic::up(&guest, IGB), Kept::by(&guest));
        let set = |policy: &str| {
            assert_eq!(host::ringfence(&format!("policy set {} {policy}", guest.name)).0, 0);
        };
        hibernate(&guest, || set("bounce"));
        let status = guest.status();
        assert_eq!(status.text("policy_in_force"), Some("bounce"));
        assert_eq!(status.device(EDU)["kept_in_place"], 1);
        kept.assert_works_and_goes();
        nic.change("true");
        nic.assert_carries_data();

        // A buffer that exposes too much for the new policy is lost, and the log says so.
        guest.switch_to("persistent,granule=2M");
        let edu = Edu::of(&guest, EDU);
        let wide = edu.map(edu.alloc(1), PAGE, Direction::FromDevice);
        hibernate(&guest, || set("single-use"));
        assert!(!edu.can_write(&wide) && guest.has_logged("cannot map its buffers again"));
        assert_eq!(inside_the_guest(&edu, false), manuals_cells("single-use")[..7]);
        Disk::of(&guest, AHCI).assert_carries_data();
        guest.power_off();
    }

    #[test]
    fn a_process_keeps_its_device_through_a_sleep() {
        let launch = Launch::by_default().set("--initramfs", "/lab/user-drivers.cpio");
        let guest = launch.device(EDU).boot("ringfence");
        guest.load_vfio();
        guest.bind(EDU, "vfio-pci");
        let edu = guest.sysfs(EDU);
        guest.sh(&format!("(user-edu {edu} type1 /tmp/go >/tmp/landed &); until [ -p /tmp/go ]; do sleep 0.1; done"));
        guest.nap();
        guest.sh("echo >/tmp/go; until [ -s /tmp/landed ]; do sleep 0.1; done");
        assert!(guest.sh("cat /tmp/landed").contains(r#""mapped":true,"neighbour":false"#));
        guest.power_off();
    }
}
