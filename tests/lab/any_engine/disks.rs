//! Disks that must be refused.

use std::process::Command;

use ringfence_lab::{Launch, Process, host, wait_until};

use crate::bad_input::assert_refused;

fn with_disk(disk: &str) -> Launch {
    Launch::for_disks().with("--disk", &format!("path={disk}"))
}

#[test]
fn a_file_that_is_no_raw_disk_is_refused_with_its_conversion_and_stays_as_it_was() {
    host::sh(
        "mkdir -p /tmp/formats; cd /tmp/formats; head -c 1000 /dev/zero >odd; gzip <odd >packed
        for format in vmdk vpc vdi qed qcow2; do qemu-img create -q -f $format $format 1M; done",
    );
    let sums = || host::sh("md5sum /tmp/formats/*");
    let before = sums();
    for (name, words) in [
        ("vmdk", ["is a vmdk image", "qemu-img convert -f vmdk -O raw /tmp/formats/vmdk"]),
        ("vpc", ["is a vhd image", "qemu-img convert -f vpc"]),
        ("vdi", ["is a vdi image", "qemu-img convert -f vdi"]),
        ("qed", ["is a qed image", "qemu-img convert -f qed"]),
        ("qcow2", ["is a qcow2 image", "image_type"]),
        ("odd", ["not whole sectors", "qemu-img convert -f raw"]),
        ("odd,image_type=raw", ["not whole sectors", "qemu-img convert -f raw"]),
        ("packed", ["is compressed", "gunzip"]),
    ] {
        assert_refused(&with_disk(&format!("/tmp/formats/{name}")), &[], words);
    }
    assert_eq!(sums(), before);
}

#[test]
fn a_disk_that_the_host_has_mounted_is_refused() {
    let _mounted = host::change(
        "modprobe loop; mke2fs -q -F -t ext4 /tmp/mounted.img 8M; losetup /dev/loop0 /tmp/mounted.img; mount /dev/loop0 /mnt",
        "umount /mnt; losetup -d /dev/loop0",
    );
    for disk in ["/dev/loop0", "/dev/loop0,readonly=on"] {
        assert_refused(&with_disk(disk), &[], ["the host has it mounted", "free it"]);
    }
    assert_refused(&with_disk("/tmp/mounted.img"), &[], ["as /dev/loop0", "unmount"]);
}

fn running(launch: Launch, image: &str) -> Process {
    let tenant = launch.spawn();
    let locks = format!("grep -c \"OFDLCK.*:$(stat -c %i {image}) \" /proc/locks || true");
    wait_until("it has the disk", || {
        !host::sh("pgrep -w -x vcpu0 || true").is_empty() && host::sh(&locks) != "0"
    });
    tenant
}

/// Whether QEMU's block layer gets the image.
fn qemu_opens(image: &str, flags: &str) -> bool {
    host::sh(&format!("qemu-io -f raw {flags} -c quit {image} 2>/dev/null && echo yes || true"))
        == "yes"
}

#[test]
fn our_locks_and_qemus_exclude_each_other() {
    const IMAGE: &str = "/tmp/locked.img";
    let readonly = || with_disk(&format!("{IMAGE},readonly=on"));
    let has_ended = || wait_until("the disk is free", || qemu_opens(IMAGE, ""));
    host::sh(&format!("truncate -s 1M {IMAGE}"));

    let mut qemu = Command::new("qemu-io");
    let qemu = Process::spawn(qemu.args(["-f", "raw", IMAGE]));
    qemu.expect("qemu-io>");
    for launch in [with_disk(IMAGE), readonly()] {
        assert_refused(&launch, &[], ["is in use", "its own image"]);
    }
    drop(qemu);

    let writer = running(with_disk(IMAGE), IMAGE);
    assert!(!qemu_opens(IMAGE, "") && !qemu_opens(IMAGE, "-r"));
    assert_refused(&readonly().set("--engine", "embedded"), &[], ["is in use", "its own image"]);
    let logging = Launch::for_disks().set("--serial", &format!("file={IMAGE}"));
    assert_refused(&logging, &[], ["it is no log", "name another file"]);
    drop(writer);
    has_ended();

    let _reader = running(readonly(), IMAGE);
    assert!(!qemu_opens(IMAGE, ""));
    assert_refused(
        &with_disk(IMAGE).set("--engine", "embedded"),
        &[],
        ["is in use", "its own image"],
    );
    let second = readonly().set("--engine", "embedded");
    let _second = second.spawn();
    wait_until("readers share it", || host::ringfence(&format!("status {}", second.name())).0 == 0);
    assert_eq!(host::sh(&format!("stat -c %s {IMAGE}")), "1048576");
}
