//! What cannot move is refused before anything stops.

use std::io::Write;
use std::os::unix::net::UnixStream;

use ringfence_lab::host::{self, E1000E, EDU, SECOND_EDU};
use ringfence_lab::{Fate, Frame, Guest, Launch, Wire};

use super::super::{DISK, prepare_host};

#[track_caller]
fn assert_is_refused(guest: &Guest, socket: &str, flags: &str, cause: &str) {
    let (code, report) = guest.try_migrate(socket, flags);
    assert!(code == 3 && report.to_string().contains(cause), "{report}");
    assert!(!guest.events().contains("paused"));
}

#[test]
fn a_destination_is_checked_first_and_waits_on_after_a_dry_run() {
    let _host = (
        prepare_host(),
        host::change(&format!("cp -p {DISK} {DISK}.copy"), &format!("rm {DISK}.copy")),
    );
    let launch = Launch::new("direct-map").set("--memory", "size=256M").with("--label", "tier=web");
    let guest =
        launch.device(EDU).with("--disk", &format!("path={DISK}")).boot("ringfence edu virtio_blk");
    let awaiting = Launch::only_a_name().await_guest();
    assert_is_refused(&guest, &awaiting.socket, "", "has the driver edu, which cannot park");
    guest.sh("rmmod edu; modprobe edu parks=1; echo new | dd of=/dev/vda conv=fsync 2>&1");
    assert_is_refused(&guest, "/tmp/nobody", "", "ringfence run --incoming");
    for (flags, cause) in [
        (String::new(), "is in use"),
        (format!(" --device {E1000E}"), "cannot take the place of"),
        (
            format!(" --device {SECOND_EDU} --disk {DISK}.copy"),
            "is not the disk that the guest has",
        ),
    ] {
        assert_is_refused(&guest, &awaiting.socket, &format!(" --dry-run{flags}"), cause);
    }
    let strict = "printf 'version = 1\\nallow_unresettable = true\\n[limits]\\npolicies = [\"bounce\"]' >/tmp/strict.toml";
    let _strict = host::change(strict, "rm /tmp/strict.toml");
    let limited = Launch::only_a_name()
        .device(SECOND_EDU)
        .await_guest_under(&["env", "RINGFENCE_HOST_CONFIG=/tmp/strict.toml"]);
    assert_is_refused(&guest, &limited.socket, "", "direct-map");

    let said = host::sh(&format!(
        "ringfence migrate --label tier=web unix:{} --dry-run --device {SECOND_EDU}",
        awaiting.socket
    ));
    assert!(said.contains("can move") && said.contains("through a switch to bounce"), "{said}");
    assert!(!guest.events().contains("switch") && !host::is_in_use(SECOND_EDU));
    let (code, report) = guest.try_migrate(&awaiting.socket, &format!(" --device {SECOND_EDU}"));
    assert_eq!(code, 0, "{report}");
    let status = awaiting.guest.status();
    assert_eq!(
        (status.text("policy_in_force"), status.0["labels"]["tier"].as_str()),
        (Some("direct-map"), Some("web"))
    );
    awaiting.guest.power_off();
}

#[test]
fn a_guest_stays_if_the_link_is_too_slow_for_its_writes() {
    let guest = Launch::by_default().set("--memory", "size=256M").device(EDU).boot("ringfence");
    guest.sh("(while :; do head -c 100000 /dev/urandom >/tmp/churn; done &)");
    let awaiting = Launch::only_a_name().device(SECOND_EDU).await_guest();
    let slow = |frame: &Frame| {
        (frame.name() == "echo").then(|| std::thread::sleep(std::time::Duration::from_millis(100)));
        Fate::Pass
    };
    Wire::to(&awaiting.socket, slow, || {
        assert_is_refused(&guest, Wire::SOCKET, " --max-outage 100ms", "--max-outage")
    });
    guest.power_off();
}

#[test]
fn a_foreign_or_oversized_stream_is_refused_by_name() {
    let start = [&b"ringfence vm"[..], &1u32.to_le_bytes()].concat();
    for (stream, cause) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "no snapshot of ringfence"),
        ([&start[..12], &9u32.to_le_bytes()].concat(), "version 9"),
        ([&start[..], &1u32.to_le_bytes(), &u32::MAX.to_le_bytes()].concat(), "too long"),
        (start.clone(), "ends too early"),
    ] {
        let mut awaiting = Launch::only_a_name().await_guest();
        UnixStream::connect(&awaiting.socket).unwrap().write_all(&stream).unwrap();
        let process = &mut awaiting.guest.process;
        assert!(
            process.wait() == Some(1) && process.errors().contains(cause),
            "{}",
            process.errors()
        );
    }
}
