//! Whatever breaks at whichever step, exactly one copy of the guest goes on, or the command says where it is.

use std::process::Command;

use ringfence_lab::{Awaiting, Conversation, Fate, Frame, Guest, Launch, Process, Wire, host};
use rustix::process::Signal;

use super::super::{assert_is_busy, boot_busy, prepare_host, with_a_vf_and_a_disk};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    Cut,
    Damage,
    KillDestination,
    KillCommand,
    KillSource,
    StopDestination,
}

/// Returns the destination, and the command's exit code and errors.
fn migrate_with(guest: &Guest, mishap: Mishap, step: &str) -> (Guest, Option<i32>, String) {
    let Awaiting { guest: destination, socket } = Launch::only_a_name().await_guest();
    let mut has_struck = false;
    let judge = |frame: &Frame| {
        if frame.name() != step || std::mem::replace(&mut has_struck, true) {
            return Fate::Pass;
        }
        match mishap {
            Mishap::Cut => return Fate::Cut,
            Mishap::Damage => return Fate::Damage,
            Mishap::KillDestination => destination.process.signal(Signal::KILL),
            Mishap::KillSource => guest.process.signal(Signal::KILL),
            Mishap::KillCommand => {
                _ = host::sh(
                    "pkill -KILL -f '^ringfence migrate'; while pgrep -r RSD -f '^ringfence migrate'; do :; done",
                )
            }
            Mishap::StopDestination => _ = host::ringfence(&format!("stop {}", destination.name)),
        }
        Fate::Pass
    };
    let (code, errors) = Wire::to(&socket, judge, || {
        let words = ["migrate", &guest.name, &format!("unix:{}", Wire::SOCKET)];
        let mut command = Process::spawn(Command::new("ringfence").args(words));
        (command.wait(), command.errors())
    });
    assert!(has_struck, "{step} never came: {errors}");
    println!("{mishap:?} at {step}: {code:?} {errors}");
    (destination, code, errors)
}

#[track_caller]
fn assert_never_ran(mut destination: Guest) {
    assert_ne!(destination.process.wait(), Some(0));
    assert!(destination.process.has_ended() && destination.process.output().is_empty());
}

#[track_caller]
fn await_state(guest: &Guest, state: &str) {
    ringfence_lab::wait_until(state, || guest.status().text("guest_state") == Some(state));
}

#[test]
fn until_the_guest_changes_hands_it_goes_on_where_it_was() {
    use Mishap::*;
    let _host = prepare_host();
    let guest = boot_busy(&with_a_vf_and_a_disk(), &[]);
    let cuts = ["manifest", "ready", "pages", "echo", "parked", "released", "end", "loaded"]
        .map(|step| (Cut, step));
    let kills =
        ["pages", "parked", "end"].map(|step| [(KillDestination, step), (KillCommand, step)]);
    let others =
        [(KillCommand, "loaded"), (Damage, "pages"), (Damage, "state"), (StopDestination, "echo")];
    for (mishap, step) in cuts.into_iter().chain(kills.into_iter().flatten()).chain(others) {
        let (destination, code, errors) = migrate_with(&guest, mishap, step);
        assert_eq!(code, (mishap != KillCommand).then_some(3), "{errors}");
        assert!(mishap != Damage || errors.contains("it is damaged"), "{errors}");
        assert_never_ran(destination);
        await_state(&guest, "running");
        assert_is_busy(&guest);
    }
    // cloud-hypervisor remembers a migration that has failed.
    let (_, code, _) = migrate_with(&guest, Cut, "pages");
    host::sh(&format!(
        "ringfence snapshot {} /tmp/after-failure; rm -r /tmp/after-failure",
        guest.name
    ));
    assert_is_busy(&guest);
    assert_eq!((code, guest.status().count("boots")), (Some(3), 1));
    let (guest, _) = guest.migrate(Launch::only_a_name().await_guest());
    assert_is_busy(&guest);
    Conversation(&guest).assert_ends_whole();
    guest.power_off();
}

#[test]
fn from_then_on_only_the_operator_can_make_it_run_there_again() {
    use Mishap::*;
    let _host = prepare_host();
    let mut guest = boot_busy(&with_a_vf_and_a_disk(), &[]);
    for mishap in [Cut, KillDestination] {
        let (destination, code, errors) = migrate_with(&guest, mishap, "go");
        assert!(code == Some(1) && errors.contains("ringfence resume"), "{errors}");
        assert_never_ran(destination);
        assert_eq!(guest.status().text("guest_state"), Some("paused"));
        guest.operate("resume");
        assert_is_busy(&guest);
    }
    for (mishap, step) in [(Cut, "going"), (Cut, "woken"), (KillCommand, "go"), (KillSource, "go")]
    {
        let (destination, code, errors) = migrate_with(&guest, mishap, step);
        assert_eq!(code, (mishap != KillCommand).then_some(1), "{errors}");
        assert_is_busy(&destination);
        if step == "going" {
            assert!(
                errors.contains("ringfence stop")
                    && guest.status().text("guest_state") == Some("paused")
            );
            host::ringfence(&format!("stop {}", guest.name));
        }
        guest.process.wait();
        assert!(guest.process.has_ended());
        guest = destination;
        assert_is_busy(&guest);
    }
    Conversation(&guest).assert_ends_whole();

    let (destination, code, errors) = migrate_with(&guest, KillSource, "parked");
    assert!(code == Some(1) && errors.contains("has ended without a word"), "{errors}");
    assert_never_ran(destination);
}
