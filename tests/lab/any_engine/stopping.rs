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
    // As systemd does to every process of a session when the host shuts down.
    host::sh(&format!("kill -TERM $(pgrep -P {0}) {0}", guest.process.id()));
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
    let mut stop = launch.attend("stop");
    for process in [&mut tenant, &mut stop] {
        let (code, errors) = (process.wait(), process.errors());
        assert!(code == Some(4) && errors.contains("cut off 1s after"), "{code:?} {errors}");
    }
}

mod long {
    use super::*;

    #[test]
    fn by_default_a_guest_that_has_begun_to_stop_gets_90_s_and_a_deaf_one_30() {
        let stops_slowly = "until [ -e /dev/input/event0 ]; do sleep 0.1; done; \
            { head -c 24 /dev/input/event0 >/dev/null; echo stopping; sleep 90; poweroff -f; } &";
        for (script, code, log) in [(stops_slowly, 0, ""), ("true", 4, "cut off 30s after")] {
            let mut guest = Launch::for_disks().boot("button evdev");
            guest.sh(script);
            guest.process.signal(Signal::TERM);
            let (ended, errors) = (guest.process.wait(), guest.process.errors());
            assert!(ended == Some(code) && errors.contains(log), "{ended:?} {errors}");
        }
    }
}
