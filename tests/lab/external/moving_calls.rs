//! `vm.snapshot`, `vm.restore` and both migration calls, through ch-remote.

use std::process::Command;

use ringfence_lab::host::{self, EDU, IGB, SECOND_EDU};
use ringfence_lab::{
    Conversation, Edu, Fate, Frame, Guest, Launch, Nic, Process, Wire, wait_until,
};
use serde_json::json;

use super::fleet;
use crate::any_engine::moving::assert_is_heard;

const FOLDER: &str = "/tmp/calls";

/// A tenant without a VM.
fn empty(policy: &str) -> Guest {
    let launch = Launch::only_a_name().set("--policy", policy).set("--engine", "cloud-hypervisor");
    let socket = format!("{FOLDER}/{}.sock", launch.name());
    let guest = Guest::new(launch.name(), launch.clone().set("--api-socket", &socket).spawn());
    wait_until("the API answers", || try_remote(&guest, "ping").is_ok());
    guest
}

fn remote_line(guest: &Guest, arguments: &str) -> String {
    format!("/lab/external/ch-remote --api-socket {FOLDER}/{}.sock {arguments}", guest.name)
}

fn try_remote(guest: &Guest, arguments: &str) -> Result<(), String> {
    let output = Command::new("sh").args(["-c", &remote_line(guest, arguments)]).output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[track_caller]
fn remote(guest: &Guest, steps: &[&str]) {
    for step in steps {
        try_remote(guest, step)
            .unwrap_or_else(|error| panic!("{step}: {error}\n{}", guest.process.errors()));
    }
}

fn boot(policy: &str, devices: &[&str], modules: &str) -> Guest {
    let vm = json!({
        "payload": fleet::payload(""),
        "memory": { "size": 256 << 20 },
        "serial": { "mode": "Tty" },
        "console": { "mode": "Off" },
        "disks": [{ "path": format!("{FOLDER}/disk") }],
        "devices": Vec::from_iter(devices.iter().map(|it| json!({ "path": host::sysfs(it), "id": format!("at{}", &it[8..10]) }))),
    });
    std::fs::write(format!("{FOLDER}/vm.json"), vm.to_string()).unwrap();
    let guest = empty(policy);
    remote(&guest, &[&format!("create {FOLDER}/vm.json"), "boot"]);
    guest.log_in(modules);
    guest
}

fn make_folder() -> host::Changed {
    host::change(
        &format!("mkdir -p {FOLDER}/saved; truncate -s 4M {FOLDER}/disk"),
        &format!("rm -r {FOLDER}"),
    )
}

/// `receive` is the command that makes the destination wait.
fn migrate(guest: &Guest, receive: &str, keys: &str) -> Result<(), String> {
    let mut waiting = Process::spawn(Command::new("sh").args(["-c", receive]));
    wait_until("it listens", || std::fs::exists(format!("{FOLDER}/in.sock")).unwrap());
    let sent =
        try_remote(guest, &format!("send-migration destination_url=unix:{FOLDER}/in.sock{keys}"));
    assert_eq!(
        waiting.wait() == Some(0),
        sent.is_ok(),
        "{sent:?}\n{}{}",
        waiting.output(),
        waiting.errors()
    );
    sent
}

fn receiving(guest: &Guest) -> String {
    remote_line(guest, &format!("receive-migration receiver_url=unix:{FOLDER}/in.sock"))
}

#[track_caller]
fn assert_is_protected(guest: &Guest, device: &str) {
    let edu = Edu::of(guest, device);
    assert_eq!(edu.reaches_a_buffer_and_beyond(edu.alloc(2)), [true, false]);
}

#[test]
fn a_vm_with_devices_is_saved_restored_and_upgraded_in_place() {
    let _folder = make_folder();
    let (snapshot, restore) = (
        format!("snapshot file://{FOLDER}/saved"),
        format!("restore source_url=file://{FOLDER}/saved"),
    );
    let guest = boot("shared", &[IGB, EDU], "ringfence igb");
    guest.sh("modprobe edu parks=1");
    Nic::up(&guest, IGB).start_conversation();
    remote(&guest, &["pause", &snapshot, "delete"]);
    assert_eq!(host::sh(&format!("stat -c %a {FOLDER}/saved/*")), "600\n600");
    assert!(try_remote(&empty("persistent"), &restore).unwrap_err().contains("the policy shared"));
    assert!(
        try_remote(&guest, &format!("{restore},memory_restore_mode=ondemand"))
            .unwrap_err()
            .contains("cannot work")
    );

    host::sh(&format!("sed -i s/{EDU}/{SECOND_EDU}/ {FOLDER}/saved/config.json"));
    let mut guest = empty("shared");
    remote(&guest, &[&restore, "resume"]);
    assert_is_heard(&guest);
    assert_is_protected(&guest, SECOND_EDU);
    host::sh(&format!("rm {FOLDER}/saved/*"));
    remote(&guest, &["pause", &snapshot, "resume"]);
    assert_is_heard(&guest);

    let successor = empty("shared");
    assert!(migrate(&guest, &receiving(&successor), "").unwrap_err().contains("in use"));
    migrate(&guest, &receiving(&successor), ",local=on").unwrap();
    assert_eq!(guest.process.wait(), Some(0), "{}", guest.process.errors());
    assert_is_heard(&successor);
    assert_is_protected(&successor, SECOND_EDU);
    Conversation(&successor).assert_ends_whole();
    successor.power_off();
}

#[test]
fn a_vm_migrates_to_another_device_and_after_its_last_one_is_unplugged() {
    let _folder = make_folder();
    let mut guest = boot("persistent", &[EDU], "ringfence virtio_blk");
    guest.sh("modprobe edu parks=1; echo kept | dd of=/dev/vda conv=fsync 2>&1");
    assert!(
        try_remote(&guest, "send-migration destination_url=tcp:10.0.0.1:9")
            .unwrap_err()
            .contains("unix:")
    );
    let mut second = empty("persistent");
    let body = json!({ "receiver_url": format!("unix:{FOLDER}/in.sock"), "devices": [{ "path": host::sysfs(SECOND_EDU) }] });
    let curl = format!("curl --fail-with-body --unix-socket {FOLDER}/{}.sock -X PUT", second.name);
    migrate(
        &guest,
        &format!("{curl} -d '{body}' http://localhost/api/v1/vm.receive-migration"),
        "",
    )
    .unwrap();
    assert_eq!(guest.process.wait(), Some(0), "{}", guest.process.errors());
    assert_is_protected(&second, SECOND_EDU);

    remote(&second, &["remove-device at05"]);
    wait_until("the device is free", || !host::is_in_use(SECOND_EDU));
    let third = empty("persistent");
    // Both sides have to undo all but the last step, and then be fit for another try.
    let mut waiting = Process::spawn(Command::new("sh").args(["-c", &receiving(&third)]));
    wait_until("it listens", || std::fs::exists(format!("{FOLDER}/in.sock")).unwrap());
    let cut = |frame: &Frame| if frame.name() == "loaded" { Fate::Cut } else { Fate::Pass };
    let send =
        || try_remote(&second, &format!("send-migration destination_url=unix:{}", Wire::SOCKET));
    assert!(
        Wire::to(&format!("{FOLDER}/in.sock"), cut, send).unwrap_err().contains("goes on here")
    );
    assert_eq!(waiting.wait(), Some(1));
    migrate(&second, &receiving(&third), "").unwrap();
    assert_eq!(second.process.wait(), Some(0));
    third.sh("dd if=/dev/vda bs=4K count=1 iflag=direct 2>/dev/null | grep kept");
    remote(&third, &[&format!("add-device path={}", host::sysfs(EDU))]);
    wait_until("it has the device", || third.status().0["devices"][0]["guest_address"].is_string());
    assert_is_protected(&third, EDU);
    third.power_off();
}

#[test]
fn a_vm_that_never_had_a_device_migrates_in_cloud_hypervisors_own_format() {
    let _folder = make_folder();
    let mut guest = boot("shared", &[], "");
    guest.sh("kept=42");
    for keys in ["", ",local=on"] {
        let next = empty("shared");
        migrate(&guest, &receiving(&next), keys).unwrap();
        guest.process.wait();
        assert!(guest.process.has_ended());
        assert_eq!(next.sh("echo $kept"), "42");
        guest = next;
    }
    guest.power_off();
}
