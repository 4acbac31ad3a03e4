//! `list`, `top`, `events`, `policy list`, and the help of every command.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use ringfence_openapi::assert_is;
use rustix::process::Signal;
use serde_json::Value;

use crate::fleet::{Fleet, Running};

#[test]
fn a_hung_tenant_is_named_and_a_dead_one_is_left_out_and_can_restart() {
    let fleet = Fleet::new();
    assert_eq!(fleet.json("list"), (0, Value::Array(Vec::new())));
    let [_web, hung, dead] = [("a", "web"), ("b", "db"), ("c", "db")]
        .map(|(name, tier)| fleet.launch(name, &format!("labels.tier = '{tier}'")));
    let _other = fleet.launch("d", "");
    hung.signal(Signal::STOP);
    drop(dead);
    assert!(fleet.path("run/c.sock").exists());

    // On a busy machine the others may be late too, now and then.
    crate::fleet::wait_until(|| {
        let (code, all) = fleet.json("list --label tier=web");
        let answered: Vec<_> = all
            .as_array()
            .unwrap()
            .iter()
            .map(|it| (it["name"].as_str().unwrap(), it["error"].is_null()))
            .collect();
        code == 4 && answered == [("a", true), ("b", false)]
    });
    assert!(fleet.run("list").1.contains("(b did not answer within 700ms)"));
    assert_eq!(fleet.json("status c").1["outcome"], "failed");
    drop(fleet.launch("c", ""));
}

#[test]
fn top_draws_on_a_terminal_until_q_and_prints_elsewhere() {
    use std::io::Write;

    let fleet = Fleet::new();
    let _tenant = fleet.launch("t1", "");
    let (code, printed) = fleet.run("top --json --count 2");
    assert_eq!((code, printed.lines().filter(|line| line.contains("\"t1\"")).count()), (0, 2));

    let top = format!("{} top", env!("CARGO_BIN_EXE_ringfence"));
    let mut script = Command::new("script");
    script.args(["-qec", &top, "/dev/null"]).env("RINGFENCE_RUNTIME_DIR", fleet.path("run"));
    let mut terminal =
        Running(script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut pieces =
        BufReader::new(terminal.0.stdout.take().unwrap()).split(0x1b).map(Result::unwrap);
    assert!(pieces.any(|piece| piece.starts_with(b"[Jt1 ")));
    terminal.0.stdin.as_ref().unwrap().write_all(b"q").unwrap();
    assert!(pieces.any(|piece| piece.starts_with(b"[?1049l")), "the screen is not given back");
    assert!(terminal.0.wait().unwrap().success());
}

#[test]
fn events_come_from_tenants_that_start_later_and_end_with_a_named_one() {
    let fleet = Fleet::new();
    let mut all = fleet.spawn("events");
    let tenant = fleet.launch("t1", "");
    let mut named = fleet.spawn("events t1");
    assert_eq!(fleet.run("policy set t1 bounce").0, 0);
    for follower in [&mut all, &mut named] {
        let lines = BufReader::new(follower.0.stdout.as_mut().unwrap()).lines().skip(1).take(2);
        let events: Vec<Value> =
            lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
        events.iter().for_each(|event| assert_is(event, "Event"));
        assert_eq!(
            [&events[0]["event"], &events[1]["outcome"], &events[1]["tenant"]],
            ["switch-started", "done", "t1"]
        );
    }
    drop(tenant);
    assert!(named.0.wait().unwrap().success());
}

#[test]
fn listeners_that_have_left_free_their_places() {
    let fleet = Fleet::new();
    let _tenant = fleet.launch("t1", "");
    assert_eq!(fleet.run("policy set t1 bounce").0, 0);
    for _ in 0..70 {
        let mut follower = fleet.spawn("events t1");
        assert!(BufReader::new(follower.0.stdout.as_mut().unwrap()).lines().next().is_some());
    }
    assert_eq!(fleet.run("status t1").0, 0);
}

#[test]
fn streams_have_a_limit_of_their_own_and_keep_nobody_else_out() {
    let fleet = Fleet::new();
    let mut tenant = fleet.launch("t1", "stop_timeout = 0");
    assert_eq!(fleet.run("policy set t1 bounce").0, 0);
    let mut followers = Vec::from_iter((0..64).map(|_| fleet.spawn("events t1")));
    followers.iter_mut().for_each(|it| {
        assert!(BufReader::new(it.0.stdout.as_mut().unwrap()).lines().next().is_some())
    });
    let (code, refusal) = fleet.run("events t1");
    assert!(code == 1 && refusal.contains("64 streams are open"), "{refusal}");
    assert_eq!(["status t1", "policy set t1 shared"].map(|line| fleet.run(line).0), [0; 2]);
    let (code, errors) = fleet.run("stop t1");
    assert!(code == 1 && errors.contains("has ended, but this command could not hear"), "{errors}");
    assert_eq!(tenant.0.wait().unwrap().code(), Some(4));
}

#[test]
fn help_and_the_list_name_each_policys_keys() {
    for line in ["run --help", "policy set --help", "policy list"] {
        let text = Fleet::new().run(line).1;
        assert!(
            text.lines().any(|row| row.starts_with("persistent ") && row.contains(" idle=10s")),
            "{text}"
        );
    }
}

#[test]
fn policies_are_listed_with_what_they_stop() {
    let (_, policies) = Fleet::new().json("policy list");
    assert_eq!(
        [&policies[4]["policy"], &policies[4]["stops"][1], &policies[4]["keys"]["idle"]],
        ["software", "invalid use", "10s"]
    );
}

#[test]
fn every_command_has_an_example_and_json_and_a_man_page() {
    let fleet = Fleet::new();
    assert_eq!(fleet.run("manual share").0, 0);
    let pages = std::fs::read_dir(fleet.path("share/man/man1")).unwrap();
    let names: Vec<_> =
        pages.map(|page| page.unwrap().file_name().into_string().unwrap()).collect();
    assert!(names.contains(&"ringfence-policy-set.1".into()));
    for name in names {
        let words: Vec<_> =
            name.trim_end_matches(".1").splitn(3, '-').skip(1).chain(["--help"]).collect();
        let (code, help) = fleet.run(&words.join(" "));
        assert!(code == 0 && help.contains("Example") && help.contains("--json"), "{help}");
    }
    assert_eq!(fleet.run("lisst").0, 2);
}

#[test]
fn a_tenant_whose_vmm_has_been_upgraded_needs_a_restart() {
    let fleet = Fleet::new();
    let fake = env!("CARGO_BIN_EXE_fake-cloud-hypervisor");
    std::os::unix::fs::symlink(fake, fleet.path("vmm")).unwrap();
    let mut command = fleet.command("run --name t1 --engine cloud-hypervisor --kernel vmlinux");
    let _tenant = Running(command.env("CLOUD_HYPERVISOR", fleet.path("vmm")).spawn().unwrap());
    fleet.await_state("t1", "running");
    let status = fleet.json("status t1").1;
    assert_eq!([&status["version"], &status["vmm_version"]], [env!("CARGO_PKG_VERSION"), "53.0"]);
    assert_eq!(status["needs_restart"], serde_json::json!([]));

    std::fs::rename(fleet.path("initrd"), fleet.path("vmm")).unwrap();
    assert!(fleet.run("status t1").1.contains("cloud-hypervisor has been upgraded"));
    assert!(fleet.run("list").1.contains("53.0 (restart)"));
}
