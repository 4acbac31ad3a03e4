//! `ringfence upgrade`.

use std::process::Command;

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{Conversation, Edu, Guest, Installation, Launch, Nic, Process, wait_until};
use ringfence_policies::POLICIES;

use super::super::{
    assert_is_busy, assert_is_heard, assert_is_not_upgraded, boot_busy, prepare_host,
    with_a_vf_and_a_disk,
};
use crate::any_engine::fault_matrix::{inside_the_guest, manuals_cells, patient};

#[test]
fn every_policy_protects_as_before_in_the_successor() {
    let installed = Installation::make();
    let launch = Launch::by_default()
        .set("--memory", "size=256M")
        .flag("--may-trap")
        .device(IGB)
        .device(EDU);
    let guest = launch.boot_under(Installation::WRAPPER, "ringfence igb");
    guest.sh("modprobe edu parks=1");
    guest.use_checked_memory(32);
    Nic::up(&guest, IGB).start_conversation();
    assert_eq!(guest.upgrade()["upgraded"], serde_json::json!([]));
    let mut waiting = launch.attend("wait");
    for policy in POLICIES {
        guest.switch_to(&patient(policy.name));
        installed.renew("ringfence");
        assert_eq!(guest.upgrade()["copied_bytes"], 0);
        assert_is_heard(&guest);
        let cells = inside_the_guest(&Edu::with_copies(&guest, EDU), false);
        assert_eq!(cells, manuals_cells(policy.name)[..7], "{}", policy.name);
    }
    guest.assert_memory_is_intact();
    Conversation(&guest).assert_ends_whole();
    guest.operate("reboot --force");
    guest.log_in("ringfence igb");
    Nic::up(&guest, IGB).assert_carries_data();
    assert!(!waiting.has_ended());
    guest.power_off();
    assert_eq!(waiting.wait(), Some(0));
    assert_eq!(
        host::sh(&format!(
            "ls /run/ringfence | grep -v last- | grep -c '^{}\\.' || true",
            launch.name()
        )),
        "0"
    );
    wait_until("the devices are free", || !host::is_in_use(IGB) && host::pinned_kib() == 0);
}

#[test]
fn a_successor_that_fails_at_any_step_leaves_the_guest_where_it_is() {
    let (_host, installed) = (prepare_host(), Installation::make());
    let guest =
        boot_busy(&with_a_vf_and_a_disk().set("--policy", "direct-map"), Installation::WRAPPER);
    installed.replace("ringfence", "/bin/false");
    assert_is_not_upgraded(&guest, "has broken");
    installed.renew("ringfence");
    host::sh(&format!("ringfence upgrade {} --dry-run | grep 'can move'", guest.name));
    assert!(!guest.events().contains("paused"));

    // The successor locks the disk only after it has claimed the devices. A waiter of higher priority takes
    // that lock as soon as it is free, and kills the successor.
    let thief =
        "flock /tmp/moving.img sh -c 'sleep 3; pkill -KILL -f \"^ringfence run --succeed\"'";
    let _thief = Process::spawn(Command::new("chrt").args(["-f", "9", "sh", "-c", thief]));
    host::sh("until grep -q -- '->' /proc/locks; do sleep 0.1; done");
    assert_is_not_upgraded(&guest, "goes on here");
    assert_is_busy(&guest);
    guest.upgrade();
    assert_is_busy(&guest);
    Conversation(&guest).assert_ends_whole();
    guest.power_off();
}

#[test]
fn private_ram_is_copied_and_the_console_keeps_its_file() {
    let (_log, installed) = (host::change("true", "rm /tmp/upgraded.log"), Installation::make());
    let launch =
        Launch::by_default().set("--engine", "embedded").set("--memory", "size=128M,shared=off");
    let launch = launch.set("--kernel", "/lab/bare-metal/counting.flat").without("--initramfs");
    let launch = launch.set("--serial", "file=/tmp/upgraded.log");
    let guest = Guest::new(launch.name(), launch.spawn_under(Installation::WRAPPER));
    let await_more = || {
        let size = || std::fs::metadata("/tmp/upgraded.log").map_or(0, |it| it.len());
        let before = size();
        wait_until("it prints", || size() > before + 8);
    };
    await_more();
    installed.renew("ringfence");
    assert_ne!(guest.upgrade()["copied_bytes"], 0);
    await_more();
}
