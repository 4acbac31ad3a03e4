//! Launches that must be refused.

use std::path::Path;

use ringfence_lab::host::{self, EDU, EDU_PAIR, SECOND_EDU, WIDE};
use ringfence_lab::{Launch, wait_until};

/// One line that has the cause and the fix, a failing exit, and no socket left.
#[track_caller]
pub fn assert_refused(launch: &Launch, wrapper: &[&str], [cause, fix]: [&str; 2]) {
    let sockets = "ls /run/ringfence 2>/dev/null | grep -v '[.]last-' || true";
    let before = host::sh(sockets);
    let mut process = launch.spawn_under(wrapper);
    let (code, message) = (process.wait(), process.errors());
    assert_eq!((code, message.lines().count()), (Some(1), 1), "{message}");
    assert!(message.contains(cause) && message.contains(fix), "{message}");
    assert_eq!(host::sh(sockets), before);
}

fn tenant() -> Launch {
    Launch::new("persistent").device(EDU)
}

#[test]
fn no_kvm() {
    let _hidden = host::change("mv /dev/kvm /dev/kvm.away", "mv /dev/kvm.away /dev/kvm");
    assert_refused(&tenant(), &[], ["cannot open /dev/kvm", "load kvm_intel or kvm_amd"]);
}

#[test]
fn a_device_that_cannot_be_assigned() {
    assert_refused(
        &tenant().device("0000:00:1d.0"),
        &[],
        ["is not a PCI device", "ringfence device list"],
    );
    assert_refused(&tenant().device(EDU), &[], ["is given twice", "keep one"]);
    assert_refused(&tenant().device(EDU_PAIR[0]), &[], [EDU_PAIR[1], "assign the whole group"]);
    let mixed =
        Launch::new("direct-map").device(EDU_PAIR[0]).device(&format!("{},iommu=off", EDU_PAIR[1]));
    assert_refused(&mixed, &[], ["shares its IOMMU group", "the same iommu="]);
    let _unbound = host::unbind(EDU);
    assert_refused(&tenant(), &[], ["not to vfio-pci", "ringfence device bind"]);
}

#[test]
fn a_device_or_name_in_use() {
    let first = tenant();
    let _running = first.spawn();
    let answers = format!("ringfence status {} 2>&1 || true", first.name());
    wait_until("the first tenant runs", || host::sh(&answers).contains("requested"));
    let second = Launch::new("persistent").device(SECOND_EDU);
    assert_refused(&second.clone().device(EDU), &[], ["is in use", "stop that tenant"]);
    assert_refused(&second.set("--name", first.name()), &[], ["is running", "another --name"]);
}

#[test]
fn a_low_memlock_limit() {
    let limited = |bytes| ["prlimit", bytes, "setpriv", "--bounding-set=-ipc_lock"];
    assert_refused(&tenant(), &limited("--memlock=65536"), ["limit is 64K", "ulimit -l 16384"]);
    let direct = Launch::new("direct-map").device(EDU);
    assert_refused(&direct, &limited("--memlock=67108864"), ["pin 528M", "ulimit -l"]);
}

#[test]
fn a_file_that_is_not_a_kernel() {
    host::sh("head -c 100000 /boot/bzImage >/tmp/cut; mkfifo /tmp/pipe");
    for (file, words) in [
        ("/etc/passwd", ["is not a kernel", "vmlinux or bzImage"]),
        ("/usr/bin/true", ["is not a kernel", "CONFIG_PVH"]),
        ("/tmp/cut", ["damaged", "copy it again"]),
        ("/tmp/pipe", ["not a regular file", "give one"]),
        ("/absent", ["No such file", "check the path"]),
    ] {
        let launch = tenant().set("--kernel", file).set("--serial", "file=/tmp/console");
        assert_refused(&launch, &[], words);
        assert!(!Path::new("/tmp/console").exists());
    }
}

#[test]
fn flags_that_cannot_work() {
    for (launch, words) in [
        (Launch::new("persistant"), ["unknown policy", "did you mean \"persistent\""]),
        (Launch::new("persistent,idel=1s"), ["unknown key", "did you mean \"idle\""]),
        (tenant().device(&format!("{SECOND_EDU},iommu=off")), ["iommu=off", "direct-map"]),
        (
            Launch::new("software").device(WIDE),
            ["profile of 0000:00:08.0 (1af4:1043)", "persistent, bounce"],
        ),
        (tenant().set("--memory", "size=16M"), ["does not fit", "raise --memory"]),
        (tenant().set("--memory", "size=1G,hugepages=on"), ["cannot allocate", "reserve them"]),
        (tenant().with("--vsock", "cid=3"), ["has no --vsock", "--engine cloud-hypervisor"]),
        (tenant().with("--disk", "vhost_user=on,socket=/s"), ["vhost-user", "shared=on"]),
    ] {
        assert_refused(&launch, &[], words);
    }
}

#[test]
fn a_cloud_hypervisor_that_is_missing_or_too_old() {
    host::sh("printf '#!/bin/sh\\necho cloud-hypervisor v41.0\\n' >/tmp/old; chmod +x /tmp/old");
    for (binary, words) in [
        ("", ["not in PATH", "set CLOUD_HYPERVISOR"]),
        ("/absent", ["cannot run /absent", "set CLOUD_HYPERVISOR"]),
        ("/usr/bin/true", ["is not cloud-hypervisor", "set CLOUD_HYPERVISOR"]),
        ("/tmp/old", ["v41, which is too old", "install v51"]),
    ] {
        let launch = tenant().set("--engine", "cloud-hypervisor");
        assert_refused(&launch, &["env", &format!("CLOUD_HYPERVISOR={binary}")], words);
    }
}

mod long {
    use super::*;

    #[test]
    fn a_disk_server_that_never_answers() {
        let _silent = std::os::unix::net::UnixListener::bind("/tmp/silent").unwrap();
        let launch = tenant().set("--memory", "size=512M,shared=on");
        let launch = launch.with("--disk", "vhost_user=on,socket=/tmp/silent");
        assert_refused(&launch, &[], ["no vhost-user-blk server answers", "start it first"]);
    }
}
