//! Working with a tenant that has no terminal.

use std::process::Command;

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Edu, Guest, Launch, Process, Status, wait_until};

/// Its log and its serial port go to a pipe that is full, and that nobody reads.
const STUCK: &str = r#"rm -f /tmp/stuck; mkfifo /tmp/stuck; exec 3<>/tmp/stuck; head -c 65536 /dev/zero >&3; exec "$@" -v </dev/null >&3 2>&3 3>&-"#;

#[test]
fn with_its_outputs_stuck_a_tenant_is_typed_into_paused_rebooted_and_waited_for() {
    let launch =
        Launch::for_disks().set("--stop-timeout", "150s").cmdline("obey_button=1").device(EDU);
    let mut tenant = launch.spawn_under(&["sh", "-c", STUCK, "-"]);
    launch.await_answer();
    let (mut waiting, log) = (launch.attend("wait"), launch.attend("logs --follow"));
    let guest = Guest::new(launch.name(), launch.attend("console"));
    guest.log_in("ringfence");
    log.expect("lab guest ready");
    assert!(guest.operate("logs").contains("lab guest ready"));

    guest.sh("(while :; do :; done &)");
    guest.operate("pause");
    let ticks = host::vcpu_ticks();
    guest.process.send("echo awake$((1 + 1))");
    guest.switch_to("bounce,on_fault=stop");
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!((guest.status().text("guest_state"), host::vcpu_ticks()), (Some("paused"), ticks));
    assert!(!guest.process.output().contains("awake2"));
    guest.operate("resume");
    guest.process.expect("awake2");

    guest.operate("reboot");
    guest.process.expect("Power down");
    guest.log_in("");
    assert_eq!(guest.status().count("boots"), 2);
    guest.sh("echo '<0>ringfence-exit=9' >/dev/kmsg");
    let mut second = launch.attend("console");
    wait_until("it is attached", || second.errors().contains("Ctrl-] leaves"));
    second.send("\x1d");
    assert_eq!((second.wait(), guest.sh("echo still here")), (Some(0), "still here".into()));
    guest.operate("stop");
    assert_eq!([tenant.wait(), waiting.wait()], [Some(9); 2]);
}

mod long {
    use super::*;

    #[test]
    fn the_serial_port_can_be_a_socket_or_a_terminal() {
        for mode in ["socket=/tmp/serial.sock", "pty"] {
            let launch = Launch::by_default().set("--serial", mode).device(EDU);
            let mut tenant = launch.spawn_in_background();
            let pty =
                Status::of(launch.name()).text("serial_pty").map(|path| format!("{path},rawer"));
            let place = pty.unwrap_or("UNIX-CONNECT:/tmp/serial.sock".into());
            let guest = Guest::new(
                launch.name(),
                Process::spawn(Command::new("socat").args(["-", &place])),
            );
            guest.log_in("ringfence edu");
            Edu::of(&guest, EDU).map_new_page();
            guest.operate("reboot --force");
            guest.log_in("");
            guest.process.send("poweroff -f");
            assert_eq!(tenant.wait(), Some(0), "{mode}");
        }
        assert!(!std::path::Path::new("/tmp/serial.sock").exists());
    }

    #[test]
    fn a_shells_background_job_is_not_stopped_by_its_terminal() {
        let as_a_job =
            r#"exec script -qec "set -m; stty tostop; $(printf '%q ' "$@") & wait \$!" /dev/null"#;
        let launch = Launch::for_disks().cmdline("obey_button=1");
        let mut terminal =
            launch.spawn_under(&["env", "SHELL=/bin/bash", "bash", "-c", as_a_job, "-"]);
        terminal.send("typed at the shell");
        terminal.expect("lab guest ready");
        wait_until("it runs", || Status::of(launch.name()).text("guest_state") == Some("running"));
        host::sh(&format!("ringfence stop {}", launch.name()));
        assert_eq!(terminal.wait(), Some(0));
    }
}
