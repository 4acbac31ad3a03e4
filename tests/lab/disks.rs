//! Raw images and vhost-user disks.

use std::path::Path;
use std::process::Command;

use ringfence_lab::{Launch, Process, host, wait_until};

use crate::any_engine::density::resize;

#[test]
fn raw_and_vhost_user_disks_keep_their_data_over_a_reboot() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| format!("{}/{name}", folder.path().display());
    let [raw, served, fixed, socket] = ["raw", "served", "fixed", "socket"].map(at);
    host::sh(&format!(
        "for disk in {raw} {served} {fixed}; do head -c 4M /dev/urandom >$disk; done"
    ));
    let _server = Process::spawn(Command::new("qemu-storage-daemon").args([
        "--blockdev",
        &format!("driver=file,node-name=disk,filename={served}"),
        "--export",
        &format!(
            "vhost-user-blk,id=e,node-name=disk,writable=on,addr.type=unix,addr.path={socket}"
        ),
    ]));
    wait_until("the server listens", || Path::new(&socket).exists());
    let launch = Launch::new("persistent")
        .set("--memory", "size=256M,shared=on")
        .with("--disk", &format!("path={raw},serial=first"))
        .with("--disk", &format!("vhost_user=on,socket={socket}"))
        .with("--disk", &format!("path={fixed},readonly=on"));
    let guest = launch.boot("ringfence virtio_blk");
    let (code, reason) = resize(&guest, "200M");
    assert!(code == 3 && reason.contains("a vhost-user server has the guest's RAM"), "{reason}");

    let on_host = || host::sh(&format!("cat {raw} {served} {fixed} | md5sum"));
    let in_guest = || guest.sh("cat /dev/vda /dev/vdb /dev/vdc | md5sum");
    let original = on_host();
    assert_eq!(in_guest(), original);
    assert_eq!(guest.sh("cat /sys/block/vda/serial"), "first");
    let scribble =
        |disk| format!("dd if=/dev/urandom of=/dev/{disk} bs=1M seek=1 count=1 conv=fsync 2>&1");
    assert_eq!(
        ["vda", "vdb", "vdc"].map(|disk| guest.try_sh(&scribble(disk)).0),
        [true, true, false]
    );
    let written = in_guest();
    assert_ne!(written, original);

    guest.process.send("reboot -f");
    guest.log_in("virtio_blk");
    assert_eq!([in_guest(), on_host()], [&*written; 2]);
    guest.power_off();

    let guest = launch.set("--balloon", "size=0,unpinned=on").boot("ringfence virtio_blk");
    guest.resize(200);
    assert_eq!(guest.sh("cat /dev/vda /dev/vdb /dev/vdc | md5sum"), written);
    guest.power_off();
}

#[test]
fn a_debian_root_file_system_boots() {
    // The emulated host's own disk, which is read-only.
    let mut tenant = Launch::new("persistent")
        .set("--initramfs", "/lab/disk-root.cpio")
        .with("--disk", "path=/dev/vda,readonly=on,direct=on")
        .cmdline("debian=1 systemd.log_color=0 systemd.show_status=1 systemd.unit=poweroff.target")
        .spawn();
    tenant.expect("Welcome to Debian GNU/Linux");
    assert_eq!(tenant.wait(), Some(0), "{}", tenant.output());
}
