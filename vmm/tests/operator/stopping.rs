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
    wait_until(|| fleet.run("status t1").0 == 0);
    tenant
}

fn ending(mut tenant: Running) -> (i32, String) {
    let mut errors = String::new();
    tenant.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
    (tenant.0.wait().unwrap().code().unwrap(), errors)
}

#[test]
fn it_is_cut_off_and_reported_at_its_timeout_unless_that_is_zero() {
    let fleet = Fleet::new();
    for signal in [Signal::TERM, Signal::INT] {
        let tenant = launch(&fleet, "200ms");
        tenant.signal(signal);
        let (code, errors) = ending(tenant);
        assert!(code == 4 && errors.contains("cut off 200ms after"), "{code} {errors}");
    }
    let tenant = launch(&fleet, "0");
    assert_eq!(fleet.run("stop t1"), (0, "t1 has ended\n".into()));
    assert_eq!(ending(tenant), (0, String::new()));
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
