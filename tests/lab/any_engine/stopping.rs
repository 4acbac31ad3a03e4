//! SIGTERM, to a guest with writes that it has not synced.

use ringfence_lab::{Guest, Launch, host};
use rustix::process::Signal;

const IMAGE: &str = "/tmp/stopped.img";

fn guest_with_unsynced_write() -> Guest {
    host::sh(&format!("rm -f {IMAGE}; mke2fs -q -t ext4 {IMAGE} 16M"));
    let launch = Launch::for_disks().set("--stop-timeout", "150s").cmdline("obey_button=1");
    let guest =
        launch.with("--disk", &format!("path={IMAGE}")).boot("virtio_blk crc32c_generic ext4");
    guest.sh("echo 0 >/proc/sys/vm/dirty_writeback_centisecs; mount -t ext4 /dev/vda /mnt; echo kept >/mnt/file");
    guest
}

fn file_in_image() -> String {
    host::sh(&format!("debugfs -R 'cat file' {IMAGE}"))
}

#[test]
fn a_guest_gets_its_power_button_and_keeps_its_writes() {
    let mut guest = guest_with_unsynced_write();
    assert_eq!(file_in_image(), "", "the write is on the disk already, so this proves nothing");
    guest.assert_no_kernel_warning();
    guest.process.signal(Signal::TERM);
    assert_eq!(guest.process.wait(), Some(0), "{}", guest.process.errors());
    assert_eq!(file_in_image(), "kept");
}

#[test]
fn a_guest_that_does_not_power_off_is_cut_off_and_reported() {
    let launch = Launch::for_disks().set("--stop-timeout", "1s");
    let mut tenant = launch.spawn();
    let runs = || host::ringfence(&format!("status {}", launch.name())).0 == 0;
    ringfence_lab::wait_until("it runs", || {
        runs() && !host::sh("pgrep -w -x vcpu0 || true").is_empty()
    });
    tenant.signal(Signal::TERM);
    assert_eq!(tenant.wait(), Some(4));
    assert!(tenant.errors().contains("the guest was cut off 1s after"), "{}", tenant.errors());
}
