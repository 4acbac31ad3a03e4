//! `--serial file=`.

use std::fs;
use std::path::Path;

use ringfence_lab::{Launch, host, wait_until};

use crate::bad_input::assert_refused;

fn logging_to(path: &str) -> Launch {
    Launch::for_disks().set("--serial", &format!("file={path}"))
}

#[test]
fn the_log_of_a_crash_outlasts_a_restart_and_a_reboot_and_is_private() {
    const LOG: &str = "/tmp/crash.log";
    host::sh(&format!("echo 'the last crash' >{LOG}; chmod 644 {LOG}"));
    // The guest's init ends at once, so it panics and reboots.
    let tenant = logging_to(LOG).cmdline("rdinit=/bin/false").spawn();
    let log = || String::from_utf8_lossy(&fs::read(LOG).unwrap()).into_owned();
    wait_until("it has crashed twice", || log().matches("Kernel panic").count() >= 2);
    wait_until("the log tells of the loop", || tenant.errors().contains("keeps rebooting"));
    assert_refused(&logging_to(LOG), &[], ["it is in use", "name another file"]);
    assert!(log().starts_with("the last crash\n"));
    assert_eq!(host::sh(&format!("stat -c %a {LOG}")), "600");
}

#[test]
fn a_refused_launch_changes_no_file() {
    host::sh(
        "cd /tmp; echo 'the last crash' >kept.log; chmod 644 kept.log; truncate -s 1M idle.img; cp /lab/host.cpio own.cpio",
    );
    let state = || host::sh("cd /tmp; stat -c '%s %a %Y' kept.log idle.img own.cpio");
    let before = state();
    for log in ["/tmp/kept.log", "/tmp/new.log"] {
        assert_refused(
            &logging_to(log).device("0000:00:1d.0"),
            &[],
            ["is not a PCI device", "device list"],
        );
    }
    assert!(!Path::new("/tmp/new.log").exists());
    for (launch, cause) in [
        (logging_to("/tmp/idle.img"), "it is no log"),
        (logging_to("/dev/vda"), "it is a disk"),
        (logging_to("/tmp/own.cpio").set("--initramfs", "/tmp/own.cpio"), "another purpose"),
        (logging_to("/tmp/idle.img").with("--disk", "path=/tmp/idle.img"), "another purpose"),
    ] {
        assert_refused(&launch, &[], [cause, "name another file"]);
    }
    assert_eq!(state(), before);
}
