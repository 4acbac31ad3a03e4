//! What Kata and libvirt count on, with neither of them.

use std::fs;
use std::os::unix::process::CommandExt;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::json;

use crate::fleet::{Fleet, Running, wait_until};

/// A shell is the shim, which works in the bundle.
fn start_shim(fleet: &Fleet) -> Running {
    let annotations = json!({ "io.kubernetes.cri.sandbox-namespace": "shop", "io.kubernetes.cri.sandbox-name": "web-0" });
    fs::write(fleet.path("config.json"), json!({ "annotations": annotations }).to_string())
        .unwrap();
    let stand_in = fleet.command("--api-socket api.sock");
    let mut shim = std::process::Command::new("sh");
    shim.args(["-c", "\"$@\"; true", "-"]).arg(stand_in.get_program()).args(stand_in.get_args());
    shim.envs(stand_in.get_envs().filter_map(|(key, value)| Some((key, value?))));
    Running(shim.current_dir(fleet.path("")).process_group(0).spawn().unwrap())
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
