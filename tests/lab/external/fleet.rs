//! ringfence as a fleet engine starts it: under cloud-hypervisor's name, with an API socket.

use std::process::{Command, Output};

use ringfence_lab::{CMDLINE, Guest, Process, host, wait_until};
use serde_json::{Value, json};

pub const PROGRAM: &str = "/tmp/stand-in/cloud-hypervisor";
pub const SOCKET: &str = "/tmp/stand-in/api.sock";
const HOST_CONFIG: &str = "/tmp/stand-in/host.toml";

/// The program, set up as the manual says. The host's default policy is `shared`.
pub fn stand_in() -> Command {
    let real = host::external("CLOUD_HYPERVISOR");
    wait_until("the last test's ringfence has ended", nothing_runs);
    host::sh(&format!(
        "rm -rf /tmp/stand-in; mkdir /tmp/stand-in; ln -s /lab/bin/ringfence {PROGRAM}"
    ));
    let settings = format!(
        "version = 1\nallow_unresettable = true\npolicy = 'shared'\ncloud_hypervisor = '{real}'\n"
    );
    std::fs::write(HOST_CONFIG, settings).unwrap();
    let mut command = Command::new(PROGRAM);
    command.env_remove("CLOUD_HYPERVISOR").env("RINGFENCE_HOST_CONFIG", HOST_CONFIG);
    command
}

/// A stand-in whose guest has yet to be created.
pub fn start(command: &mut Command) -> Guest {
    reach(Process::spawn(command))
}

pub fn reach(process: Process) -> Guest {
    wait_until("the API answers", || try_remote("ping").status.success());
    Guest::new(&format!("tenant-{}", process.id()), process)
}

pub fn try_remote(arguments: &str) -> Output {
    let mut command = Command::new("/lab/external/ch-remote");
    command.args(["--api-socket", SOCKET]).args(arguments.split(' ')).output().unwrap()
}

/// The real ch-remote, which must succeed. Returns the JSON that it prints, if any.
#[track_caller]
pub fn remote(arguments: &str) -> Value {
    let output = try_remote(arguments);
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

pub fn payload(more_cmdline: &str) -> Value {
    let cmdline = format!("{CMDLINE} {more_cmdline}");
    json!({ "kernel": "/boot/vmlinux", "initramfs": "/lab/guest.cpio", "cmdline": cmdline })
}

fn nothing_runs() -> bool {
    host::sh("pgrep -c -r RSD -x 'ringfence|cloud-hyperviso' || true") == "0"
}

pub fn assert_all_is_released(device: &str) {
    wait_until("both processes have ended", || nothing_runs() && !host::is_in_use(device));
    assert!(!host::is_bus_master(device));
    assert_eq!(host::pinned_kib(), 0);
}
