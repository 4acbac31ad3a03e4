//! ringfence in cloud-hypervisor's place, driven by the real ch-remote.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::Path;

use ringfence_lab::host::{self, EDU, IGB, SECOND_EDU};
use ringfence_lab::{CMDLINE, Edu, Nic, Process, wait_until};
use rustix::io::{FdFlags, fcntl_setfd};
use serde_json::json;

use super::fleet::{self, SOCKET, remote, try_remote};

#[track_caller]
fn assert_refused(arguments: &str, cause: &str) {
    let output = try_remote(arguments);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains(cause), "{arguments}: {message}");
}

fn add(address: &str, keys: &str) -> String {
    format!("add-device path={}{keys}", host::sysfs(address))
}

#[test]
fn devices_are_protected_from_create_and_from_hot_add_until_they_are_removed() {
    let mut command = fleet::stand_in();
    let mut guest = fleet::start(command.args(["--api-socket", &format!("path={SOCKET}")]));
    let vm = json!({
        "payload": fleet::payload("ringfence.policy=single-use"),
        "serial": { "mode": "Tty" },
        "console": { "mode": "Off" },
        "devices": [{ "path": host::sysfs(EDU), "iommu": false, "id": "first" }],
    });
    std::fs::write("/tmp/vm.json", vm.to_string()).unwrap();
    remote("create /tmp/vm.json");
    assert_refused("create /tmp/vm.json", "already created");
    remote("boot");
    guest.log_in("ringfence edu igb");
    assert_eq!(guest.status().text("policy_in_force"), Some("single-use"));
    let config = remote("info")["config"].take();
    assert_eq!(config["devices"][0]["path"], host::sysfs(EDU));
    assert!(config["generic_vhost_user"].is_null(), "the kicker shows: {config}");
    guest.sh("ls /sys/bus/virtio/drivers/ringfence_kicker/virtio*");

    assert_refused(&add(EDU, ""), "in use");
    assert_refused(&add(IGB, ",id=first"), "is taken");
    assert_refused("snapshot file:///tmp", "pause the VM");
    assert_refused("send-migration destination_url=unix:/tmp/nowhere", "cannot park");
    assert_refused("remove-device _ringfence", "belongs to the IOMMU");
    assert_eq!(remote(&add(IGB, ",iommu=on,id=nic"))["id"], "nic");
    Nic::up(&guest, IGB).assert_carries_data();

    // Nothing of a device is left for the next one at its address.
    let (edu, place) = (Edu::of(&guest, EDU), guest.sysfs(EDU));
    let stale = edu.map_new_page();
    assert!(edu.can_write(&stale));
    remote("remove-device first");
    wait_until("the host has the device back", || !host::is_in_use(EDU));
    remote(&add(SECOND_EDU, ""));
    assert_eq!(guest.sysfs(SECOND_EDU), place);
    let edu = Edu::of(&guest, SECOND_EDU);
    let fresh = edu.alloc(1);
    assert!(!edu.write_lands(stale.address, fresh) && !edu.write_lands(fresh, fresh));
    assert_eq!(guest.status().0["devices"].as_array().unwrap().len(), 2);
    assert!(edu.can_write(&edu.map_new_page()));
    guest.assert_no_kernel_warning();

    remote("reboot");
    guest.log_in("ringfence igb");
    Nic::up(&guest, IGB).start_endless_traffic();
    remote("remove-device nic");
    wait_until("the host has the NIC back", || !host::is_in_use(IGB));
    assert_eq!(guest.status().count("pinned_bytes"), 0);
    guest.assert_no_kernel_warning();

    remote("delete");
    assert!(!host::is_in_use(SECOND_EDU));
    remote("shutdown-vmm");
    assert_eq!(guest.process.wait(), Some(0));
    assert!(!Path::new(SOCKET).exists());
}

#[test]
fn it_takes_the_whole_command_line_and_an_inherited_socket() {
    let mut command = fleet::stand_in();
    let listener = UnixListener::bind(SOCKET).unwrap();
    fcntl_setfd(&listener, FdFlags::empty()).unwrap();
    let flags =
        "--kernel /boot/vmlinux --initramfs /lab/guest.cpio --serial tty --console off --cmdline";
    command.args(flags.split(' ')).arg(CMDLINE);
    command.args(["--device", &format!("path={},iommu=off", host::sysfs(EDU))]);
    let mut guest =
        fleet::start(command.args(["--api-socket", &format!("fd={}", listener.as_raw_fd())]));
    std::fs::remove_file(SOCKET).unwrap();
    guest.log_in("ringfence edu");
    assert_eq!(guest.status().text("policy_in_force"), Some("shared"));
    let edu = Edu::of(&guest, EDU);
    assert!(edu.can_write(&edu.map_new_page()));

    // Here ringfence is the child, and still takes cloud-hypervisor with it.
    host::sh(&format!("kill -KILL {}", guest.status().count("pid")));
    assert_eq!(guest.process.wait(), None);
    fleet::assert_all_is_released(EDU);
}

#[test]
fn it_gives_cloud_hypervisors_version_and_fails_as_one_process() {
    let mut command = fleet::stand_in();
    let real = host::sh("$CLOUD_HYPERVISOR --version");
    assert_eq!(
        String::from_utf8(command.arg("--version").output().unwrap().stdout).unwrap().trim(),
        real
    );

    let flags = ["--kernel", "/boot/vmlinux", "--device", "path=/absent"];
    let mut process = Process::spawn(fleet::stand_in().args(flags));
    assert_eq!((process.wait(), process.errors().lines().count()), (Some(1), 1));
}

#[test]
fn a_client_can_add_any_disk_but_one_among_the_systems_files() {
    let mut command = fleet::stand_in();
    let _mounted = host::change("mount -t tmpfs disks /usr/src", "umount -l /usr/src");
    host::sh("truncate -s 1M /usr/src/disk /tmp/disk");
    let mut guest = fleet::start(command.args(["--api-socket", SOCKET]));
    std::fs::write("/tmp/vm.json", json!({ "payload": fleet::payload("") }).to_string()).unwrap();
    remote("create /tmp/vm.json");
    remote("boot");
    remote("add-disk path=/tmp/disk,image_type=raw");
    assert_refused("add-disk path=/usr/src/disk,image_type=raw", "Permission denied");
    remote("shutdown-vmm");
    assert_eq!(guest.process.wait(), Some(0));
}

#[test]
fn a_snapshot_is_restored_only_if_it_has_no_assigned_device() {
    let mut command = fleet::stand_in();
    let mut guest = fleet::start(command.args(["--api-socket", SOCKET]));
    let vm = json!({ "payload": fleet::payload(""), "memory": { "size": 128 << 20 }, "console": { "mode": "Off" } });
    std::fs::write("/tmp/vm.json", vm.to_string()).unwrap();
    host::sh("rm -rf /tmp/saved; mkdir /tmp/saved");
    let restore = "restore source_url=file:///tmp/saved,resume=true";
    for step in
        ["create /tmp/vm.json", "boot", "pause", "snapshot file:///tmp/saved", "delete", restore]
    {
        remote(step);
    }
    assert_eq!(remote("info")["state"], "Running");
    remote("delete");

    let device = format!(r#""devices":[{{"path":"{}","id":"own"}}]"#, host::sysfs(EDU));
    host::sh(&format!(r#"sed -i '1s|^{{|{{{device},|' /tmp/saved/config.json"#));
    assert_refused(restore, "would not be protected");
    assert!(!try_remote("info").status.success() && !host::is_in_use(EDU));
    remote("shutdown-vmm");
    assert_eq!(guest.process.wait(), Some(0));
}

#[test]
fn a_clients_disks_and_log_are_as_safe_as_the_command_lines() {
    let mut command = fleet::stand_in();
    host::sh(
        "cd /tmp; rm -rf saved; mkdir saved; echo 'the last crash' >api.log; truncate -s 1M api.img
        qemu-img create -q -f vmdk api.vmdk 1M",
    );
    let mut guest = fleet::start(command.args(["--api-socket", SOCKET]));
    let write_config = |disk: &str, log: &str| {
        let vm = json!({
            "payload": fleet::payload(""),
            "memory": { "size": 256 << 20 },
            "console": { "mode": "Off" },
            "serial": { "mode": "File", "file": log },
            "disks": [{ "path": disk }],
        });
        std::fs::write("/tmp/vm.json", vm.to_string()).unwrap();
    };
    write_config("/tmp/api.vmdk", "/tmp/api.log");
    assert_refused("create /tmp/vm.json", "qemu-img convert");
    write_config("/tmp/api.img", "/tmp/api.img");
    assert_refused("create /tmp/vm.json", "name another file");

    write_config("/tmp/api.img", "/tmp/api.log");
    remote("create /tmp/vm.json");
    remote("boot");
    assert_eq!(remote("info")["config"]["serial"]["file"], "/tmp/api.log");
    assert_refused("add-disk path=/tmp/api.vmdk", "qemu-img convert");
    assert_refused("add-disk path=/tmp/api.img", "is in use");
    let boots = || host::sh("grep -ac 'lab guest ready' /tmp/api.log || true");
    wait_until("the log has its boot", || boots() == "1");

    for step in ["pause", "snapshot file:///tmp/saved", "delete"] {
        remote(step);
    }
    assert!(host::sh("cat /tmp/saved/config.json").contains("/tmp/api.log"));
    remote("restore source_url=file:///tmp/saved,resume=true");
    remote("reboot");
    wait_until("the log has both boots", || boots() == "2");
    assert_eq!(host::sh("head -n 1 /tmp/api.log"), "the last crash");
    remote("shutdown-vmm");
    assert_eq!(guest.process.wait(), Some(0));
}
