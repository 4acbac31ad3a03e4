//! `ringfence snapshot` and `ringfence run --restore`.

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Conversation, Guest, Launch, Nic};
use serde_json::Value;

use super::moving::assert_is_heard;

const FOLDER: &str = "/tmp/snapshots";
const SAVED: &str = "/tmp/snapshots/saved";
const DISK: &str = "/tmp/snapshots/disk";

fn make_folder() -> host::Changed {
    host::change(&format!("mkdir {FOLDER}; truncate -s 4M {DISK}"), &format!("rm -rf {FOLDER}"))
}

#[track_caller]
fn save(guest: &Guest, flags: &str) -> Value {
    host::sh(&format!("rm -rf {SAVED}"));
    let (code, result) = host::ringfence(&format!("snapshot {} {SAVED}{flags}", guest.name));
    assert_eq!(code, 0, "{result}\n{}", guest.process.errors());
    result
}

#[track_caller]
fn save_and_stop(mut guest: Guest) {
    save(&guest, " --stop");
    assert_eq!(guest.process.wait(), Some(0), "{}", guest.process.errors());
}

#[test]
fn a_guest_is_restored_with_its_connection_and_its_disk() {
    let _folder = make_folder();
    let launch = Launch::by_default().vcpus(2).device(IGB).with("--disk", &format!("path={DISK}"));
    let guest = launch.boot("ringfence igb virtio_blk");
    Nic::up(&guest, IGB).start_conversation();
    guest.sh("head -c 65536 /dev/urandom | tee /tmp/written | dd of=/dev/vda conv=fsync 2>&1");
    save_and_stop(guest);
    assert!(!host::is_in_use(IGB));
    assert_eq!(host::sh(&format!("cd {SAVED}; stat -c %a . *")), "700\n600\n600");

    let guest = Launch::restoring(SAVED).resume();
    assert_is_heard(&guest);
    Conversation(&guest).assert_ends_whole();
    guest.sh("dd if=/dev/vda bs=64K count=1 iflag=direct 2>/dev/null | cmp - /tmp/written");
    assert_eq!(guest.status().text("policy_in_force"), Some("bounce"));
    guest.power_off();
}

mod long {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use ringfence_lab::host::{E1000E, EDU, IGB_VF, NVME, SECOND_EDU, VIRTIO_NET, VMXNET3};
    use ringfence_lab::{Edu, Guide, MIB, Process, REPORTING, wait_until};
    use ringfence_policies::POLICIES;
    use rustix::process::Signal;

    use super::*;
    use crate::any_engine::fault_matrix::{inside_the_guest, manuals_cells, patient};
    use crate::bad_input::assert_refused;

    #[track_caller]
    fn assert_is_not_saved(guest: &Guest, folder: &str, cause: &str) {
        let before = host::sh(&format!("find {FOLDER}"));
        let (code, result) = host::ringfence(&format!("snapshot {} {folder} --stop", guest.name));
        assert!(code != 0 && result.to_string().contains(cause), "{result}");
        assert_eq!(host::sh(&format!("find {FOLDER}")), before);
    }

    #[test]
    fn each_nic_keeps_its_connection_in_the_guest_that_goes_on_and_in_the_restored_one() {
        let _folder = make_folder();
        for (nic, driver) in [(E1000E, "e1000e"), (VMXNET3, "vmxnet3"), (VIRTIO_NET, "virtio_net")]
        {
            let launch = Launch::by_default();
            let guest = launch.device(nic).boot(&format!("ringfence {driver}"));
            Nic::up(&guest, nic).start_conversation();
            save(&guest, "");
            assert_is_heard(&guest);
            save_and_stop(guest);
            let guest = Launch::restoring(SAVED).resume();
            assert_is_heard(&guest);
            Conversation(&guest).assert_ends_whole();
            guest.power_off();
        }
    }

    #[test]
    fn every_policy_protects_as_before_on_another_device() {
        let _folder = make_folder();
        let launch = Launch::by_default().flag("--may-trap").device(IGB).device(SECOND_EDU);
        let mut guest = launch.boot("ringfence igb");
        guest.sh("head -c 8000000 /dev/urandom >/tmp/kept");
        let sum = guest.sh("md5sum /tmp/kept");
        for (policy, edu) in POLICIES.iter().zip([EDU, SECOND_EDU].iter().cycle()) {
            guest.switch_to(&patient(policy.name));
            guest.sh("rm -f /tmp/enough /tmp/ended");
            Nic::up(&guest, IGB).start_conversation();
            save_and_stop(guest);
            guest = Launch::restoring(SAVED).device(IGB).device(edu).resume();
            assert_is_heard(&guest);
            Conversation(&guest).assert_ends_whole();
            guest.sh("modprobe edu");
            let cells = inside_the_guest(&Edu::with_copies(&guest, edu), false);
            assert_eq!(cells, manuals_cells(policy.name)[..7], "{}", policy.name);
            guest.sh("rmmod edu");
        }
        assert_eq!(guest.sh("md5sum /tmp/kept"), sum);
        guest.sh("dmesg | grep -c 'cannot map' | grep -x 0");
        guest.assert_no_kernel_warning();
        guest.operate("reboot --force");
        guest.log_in("ringfence igb");
        Nic::up(&guest, IGB).assert_carries_data();
        guest.power_off();
    }

    #[test]
    fn the_guides_guest_gets_another_vf_with_its_address() {
        let (_igb, _folder) = (host::give_igb_to_the_host(), make_folder());
        let vf_guide = Guide::new(include_str!("../../../docs/virtual-functions.md"));
        let guide = Guide::new(include_str!("../../../docs/snapshots.md"))
            .replace("/var/lib/ringfence", FOLDER);
        let engine = std::env::var("LAB_ENGINE").unwrap();
        guide.save(&format!("{}engine = '{engine}'", vf_guide.block(0)), "t1.toml");
        let (mut tenant, guest) = guide.launch(vf_guide.block(1));
        guest.log_in("ringfence igbvf");
        Nic::up(&guest, IGB_VF).start_conversation();
        guide.run(0);
        assert_eq!(tenant.wait(), Some(0));

        let neighbour = Launch::idle().with("--device", &format!("pf={IGB}"));
        let _neighbour = neighbour.spawn_in_background();
        let (_tenant, guest) = guide.launch(guide.block(1));
        assert_is_heard(&guest);
        Conversation(&guest).assert_ends_whole();
        assert_ne!(guest.status().0["devices"][0]["host_address"], IGB_VF);
        assert_eq!(guest.sh("cat /sys/class/net/eth0/address"), "02:00:00:00:00:42");
    }

    #[test]
    fn what_cannot_be_saved_is_refused_by_name_and_runs_on() {
        let _folder = make_folder();
        let launch = Launch::by_default().set("--initramfs", "/lab/user-drivers.cpio");
        let guest = launch.device(EDU).boot("");
        assert_is_not_saved(&guest, SAVED, "load it in the guest");
        guest.sh("modprobe -a ringfence edu");
        assert_is_not_saved(&guest, SAVED, &format!("{EDU} has the driver edu, which cannot park"));
        guest.load_vfio();
        guest.bind(EDU, "vfio-pci");
        assert_is_not_saved(&guest, SAVED, "a process of the guest has it");
        assert_is_not_saved(&guest, FOLDER, "exists already");
        guest.power_off();

        let guest = Launch::by_default().device(NVME).boot("ringfence");
        assert_is_not_saved(&guest, SAVED, &format!("{NVME} controls disks"));
        guest.power_off();
    }

    #[test]
    fn a_guest_goes_on_if_the_disk_fills_or_the_command_is_killed() {
        let _folder = make_folder();
        let _small = host::change(
            &format!("mkdir {FOLDER}/small; mount -t tmpfs -o size=4M small {FOLDER}/small"),
            &format!("umount {FOLDER}/small"),
        );
        let guest = Launch::by_default().device(IGB).boot("ringfence igb");
        Nic::up(&guest, IGB).start_conversation();
        assert_is_not_saved(&guest, &format!("{FOLDER}/small/saved"), "No space left");
        assert_is_heard(&guest);

        for step in ["", "/tenant.toml"] {
            let words = ["snapshot", &guest.name, SAVED, "--stop"];
            let mut command = Process::spawn(std::process::Command::new("ringfence").args(words));
            let sign = format!("{FOLDER}/.saved.partial{step}");
            while !std::fs::exists(&sign).unwrap() {
                assert!(!command.has_ended(), "{}", command.errors());
                std::thread::yield_now();
            }
            command.signal(Signal::KILL);
            command.wait();
            assert!(!std::fs::exists(SAVED).unwrap());
            assert_is_heard(&guest);
        }
        save(&guest, "");
        assert_eq!(host::sh(&format!("ls -A {FOLDER}")), "disk\nsaved\nsmall");
        assert_is_heard(&guest);
        Conversation(&guest).assert_ends_whole();
        guest.power_off();
    }

    #[test]
    fn a_stop_lets_the_guest_power_off_while_a_client_is_stuck() {
        let mut guest = Launch::for_disks().cmdline("obey_button=1").device(EDU).boot("ringfence");
        let mut client =
            UnixStream::connect(format!("/run/ringfence/{}.sock", guest.name)).unwrap();
        let head = "Connection: upgrade\r\nUpgrade: ringfence-snapshot";
        write!(client, "PUT /api/v1/tenant.snapshot HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        client.read_exact(&mut [0; 100_000]).unwrap();
        let (code, answer) = host::ringfence(&format!("pause {}", guest.name));
        assert!(
            code == 3 && answer.to_string().contains("a snapshot or a move is under way"),
            "{answer}"
        );
        guest.operate("stop");
        assert_eq!(guest.process.wait(), Some(0), "{}", guest.process.errors());
    }

    #[test]
    fn a_snapshot_is_refused_if_it_or_its_disk_has_changed_or_the_nic_is_another_model() {
        let _folder = make_folder();
        let launch = Launch::by_default().device(IGB).with("--disk", &format!("path={DISK}"));
        let guest = launch.boot("ringfence igb virtio_blk");
        save(&guest, "");
        host::sh(&format!("cp -p {DISK} {DISK}.copy"));
        guest.sh("echo later | dd of=/dev/vda conv=fsync 2>&1");
        guest.power_off();
        assert_refused(&Launch::restoring(SAVED), &[], ["has changed since", "cp -p"]);

        let restoring = || Launch::restoring(SAVED).with("--disk", &format!("path={DISK}.copy"));
        assert_refused(&restoring().device(E1000E), &[], ["cannot take the place of", IGB]);
        assert_refused(&restoring().vcpus(2), &[], ["--cpus cannot change", "leave it out"]);
        let read_only =
            Launch::restoring(SAVED).with("--disk", &format!("path={DISK}.copy,readonly=on"));
        assert_refused(&read_only, &[], ["readonly=off", "readonly=on"]);
        let flip = format!(
            "f={SAVED}/guest; dd if=$f bs=1 skip=9000000 count=1 status=none | tr '\\0-\\377' '\\200-\\377\\0-\\177' | dd of=$f bs=1 seek=9000000 conv=notrunc status=none"
        );
        host::sh(&flip);
        let mut tenant = restoring().spawn();
        assert!(tenant.wait() == Some(1) && tenant.errors().contains("it is damaged"));
        host::sh(&flip);
        let guest = restoring().resume();
        guest.sh("! head -c 5 /dev/vda | grep later");
        Nic::up(&guest, IGB).assert_carries_data();
        guest.power_off();
    }

    #[test]
    fn memory_that_was_given_back_takes_no_room() {
        let _folder = make_folder();
        let guest = Launch::by_default().with("--balloon", REPORTING).device(EDU).boot("ringfence");
        guest.use_checked_memory(128);
        let bytes = || save(&guest, "")["bytes"].as_u64().unwrap();
        let before = bytes();
        guest.free_memory("checked");
        wait_until("the snapshot is smaller", || {
            // After each wake, Linux waits 2 s before it reports free pages.
            guest.sh("sleep 5");
            bytes() < before - 64 * MIB
        });
        guest.power_off();
    }
}
