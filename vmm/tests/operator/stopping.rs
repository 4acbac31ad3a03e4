//! Stopping a tenant whose guest never powers off.

use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::fleet::{Fleet, Running, wait_until};

fn launch(fleet: &Fleet, timeout: &str) -> Running {
    let line = format!(
        "run --name t1 --engine cloud-hypervisor --kernel vmlinux --stop-timeout {timeout}"
    );
    let tenant =
        Running(fleet.command(&line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    fleet.await_state("t1", "running");
    tenant
}

fn ending(mut tenant: Running) -> (i32, String) {
    let mut errors = String::new();
    tenant.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
    (tenant.0.wait().unwrap().code().unwrap(), errors)
}

#[test]
fn it_is_cut_off_and_reported_at_its_timeout() {
    let fleet = Fleet::new();
    for signal in [Signal::TERM, Signal::INT] {
        let tenant = launch(&fleet, "200ms");
        tenant.signal(signal);
        let (code, errors) = ending(tenant);
        assert!(code == 4 && errors.contains("cut off 200ms after"), "{code} {errors}");
    }
    let tenant = launch(&fleet, "0");
    let reason = "the guest was cut off, and has lost what it had not written yet";
    assert_eq!(fleet.run("stop t1"), (4, format!("ringfence: t1 has ended: {reason}\n")));
    assert_eq!(ending(tenant), (4, format!("ringfence: {reason}\n")));
}

#[test]
fn a_second_signal_ends_it_at_once_but_a_hangup_does_not() {
    let fleet = Fleet::new();
    let tenant = launch(&fleet, "60min");
    assert_eq!(fleet.json("status t1").1["stopping"], false);
    for signal in [Signal::TERM, Signal::HUP] {
        tenant.signal(signal);
        wait_until(|| fleet.json("status t1").1["stopping"] == true);
        // Sooner, the next signal would be taken for an echo of this one.
        std::thread::sleep(Duration::from_millis(300));
    }
    assert_eq!(fleet.run("status t1").0, 0);
    tenant.signal(Signal::TERM);
    let (code, errors) = ending(tenant);
    assert!(code == 4 && errors.contains("at a second signal"), "{code} {errors}");
}

#[test]
fn a_timeout_ends_it_with_4_and_its_last_event_has_its_exit_code() {
    let fleet = Fleet::new();
    let mut tenant = fleet.launch("t1", "timeout = '10 min'\nstop_timeout = '1ms'");
    assert_eq!(fleet.run("wait t1 --timeout 50ms"), (4, "ringfence: t1 still runs\n".into()));
    let mut events = fleet.spawn("events t1");
    assert_eq!(fleet.run("policy set t1 shared").0, 0);
    events.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    tenant.signal(Signal::TERM);
    assert!(
        std::io::read_to_string(events.0.stdout.take().unwrap())
            .unwrap()
            .contains(r#""event":"ended","exit_code":4"#)
    );
    assert_eq!(tenant.0.wait().unwrap().code(), Some(4));

    let (code, errors) = fleet.run("run --config t1.toml --timeout 100ms");
    assert!(code == 4 && errors.contains("its timeout of 100ms"), "{errors}");
}

#[test]
fn a_log_that_nobody_reads_costs_only_lines() {
    let fleet = Fleet::new();
    let line = "run --name t1 --engine cloud-hypervisor --kernel vmlinux --stop-timeout 0 -vv";
    let mut tenant =
        Running(fleet.command(line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    wait_until(|| fleet.run("status t1").0 == 0);
    wait_until(|| {
        // The tenant logs each client that talks nonsense.
        for _ in 0..500 {
            let mut client =
                std::os::unix::net::UnixStream::connect(fleet.path("run/t1.sock")).unwrap();
            std::io::Write::write_all(&mut client, b"?\r\n\r\n").unwrap();
        }
        fleet.json("status t1").1["dropped_log_lines"] != 0
    });
    tenant.signal(Signal::TERM);
    assert_eq!(tenant.0.wait().unwrap().code(), Some(4));
}

#[test]
fn a_signal_at_any_moment_of_a_launch_leaves_no_socket() {
    let fleet = Fleet::new();
    let line = "run --name t1 --engine cloud-hypervisor --kernel vmlinux --stop-timeout 0";
    for delay in 0..60 {
        let mut tenant = Running(fleet.command(line).stderr(Stdio::null()).spawn().unwrap());
        std::thread::sleep(Duration::from_micros(500 * delay));
        tenant.signal(Signal::TERM);
        assert!(!tenant.0.wait().unwrap().success());
        assert!(!fleet.path("run/t1.sock").exists(), "after {delay} steps");
    }
}
