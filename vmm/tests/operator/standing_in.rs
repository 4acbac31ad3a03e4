//! What Kata and libvirt count on, with neither of them.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::json;

use crate::fleet::{Fleet, Running, wait_until};

/// The script has ringfence with these flags as its arguments.
fn in_a_shell(fleet: &Fleet, script: &str, flags: &str) -> Command {
    let (stand_in, mut shell) = (fleet.command(flags), Command::new("sh"));
    shell.args(["-c", script, "-"]).arg(stand_in.get_program()).args(stand_in.get_args());
    shell.envs(stand_in.get_envs().filter_map(|(key, value)| Some((key, value?))));
    shell.current_dir(fleet.path(""));
    shell
}

/// A shell is the shim, which works in the bundle.
fn start_shim(fleet: &Fleet) -> Running {
    let annotations = json!({ "io.kubernetes.cri.sandbox-namespace": "shop", "io.kubernetes.cri.sandbox-name": "web-0" });
    fs::write(fleet.path("config.json"), json!({ "annotations": annotations }).to_string())
        .unwrap();
    let mut shim = in_a_shell(fleet, "\"$@\"; true", "--api-socket api.sock");
    Running(shim.process_group(0).spawn().unwrap())
}

#[test]
fn a_pod_names_its_tenant_which_ends_with_the_shim_or_its_group() {
    let fleet = Fleet::new();
    for kill in [kill_process, kill_process_group] {
        let shim = start_shim(&fleet);
        wait_until(|| fleet.run("status shop_web-0").0 == 0);
        assert_eq!(
            fleet.json("status shop_web-0").1["labels"],
            json!({ "namespace": "shop", "pod": "web-0" })
        );
        kill(Pid::from_child(&shim.0), Signal::KILL).unwrap();
        wait_until(|| fs::read_dir(fleet.path("run")).unwrap().next().is_none());
    }
}

#[test]
fn the_earliest_failure_opens_and_closes_the_callers_pipe() {
    let fleet = Fleet::new();
    fs::write(fleet.path("host.toml"), "version = 1\npolicy = 'bonce'").unwrap();
    let pipe = fleet.path("events");
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    let reader = std::thread::spawn(|| fs::read(pipe).unwrap());
    let (code, said) = fleet.run("--api-socket api.sock --event-monitor path=events");
    assert!(code == 1 && said.contains("bonce"), "{said}");
    wait_until(|| reader.is_finished());
}

#[test]
fn a_devices_path_may_end_in_a_slash_as_libvirts_does() {
    let fleet = Fleet::new();
    let mut stand_in =
        Running(fleet.command("--api-socket api.sock").stderr(Stdio::piped()).spawn().unwrap());
    wait_until(|| UnixStream::connect(fleet.path("api.sock")).is_ok());
    let vm = json!({ "devices": [{ "path": fleet.path("run/") }] }).to_string();
    let mut client = UnixStream::connect(fleet.path("api.sock")).unwrap();
    write!(client, "PUT /api/v1/vm.create HTTP/1.1\r\nContent-Length: {}\r\n\r\n{vm}", vm.len())
        .unwrap();
    // That folder is no device, and the sandbox has to let ringfence find that out.
    let mut log = BufReader::new(stand_in.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let verdict = log.find(|line| line.contains("refused") || line.contains("sandbox forbids"));
    assert!(verdict.as_ref().unwrap().contains("refused an API request"), "{verdict:?}");
}

#[test]
fn a_vm_ends_once_its_caller_has_removed_its_socket_and_its_pipe() {
    let fleet = Fleet::new();
    let (pipe, socket) = (fleet.path("events"), fleet.path("api.sock"));
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    let reader = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    // A shell gives the socket its number.
    let mut caller = in_a_shell(
        &fleet,
        "exec \"$@\" 3<&0 </dev/null",
        "--api-socket fd=3 --event-monitor path=events",
    );
    let mut vmm =
        Running(caller.stdin(OwnedFd::from(UnixListener::bind(&socket).unwrap())).spawn().unwrap());
    let status = format!("status tenant-{}", vmm.0.id());
    wait_until(|| fleet.run(&status).0 == 0);

    drop(reader);
    fs::remove_file(pipe).unwrap();
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(fleet.run(&status).0, 0, "its caller can still reach it");
    fs::remove_file(socket).unwrap();
    wait_until(|| vmm.0.try_wait().unwrap().is_some());
    wait_until(|| fs::read_dir(fleet.path("run")).unwrap().next().is_none());
}

#[test]
fn a_fleet_engines_sizes_are_bytes_however_small() {
    let fleet = Fleet::new();
    let (code, tenant) = fleet.json("--kernel vmlinux --balloon size=2097152 --check");
    assert_eq!((code, &tenant["balloon"]), (0, &"size=2097152".into()));
}
