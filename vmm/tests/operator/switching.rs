//! `policy set` over several tenants. The lab tests what a switch does to a guest.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fleet::Fleet;

fn outcomes((code, reports): (i32, Value)) -> (i32, Value) {
    (code, reports.as_array().unwrap().iter().map(|report| report["outcome"].clone()).collect())
}

#[test]
fn tenants_are_picked_by_label_and_the_choice_is_saved() {
    let fleet = Fleet::new();
    let lines = |tier| format!("policy = 'shared' # for now\nlabels.tier = '{tier}'");
    let _tenants = [("a", "web"), ("b", "db"), ("c", "web")]
        .map(|(name, tier)| fleet.launch(name, &lines(tier)));
    let policies = || {
        ["a", "b", "c"]
            .map(|name| fleet.json(&format!("status {name}")).1["requested_policy"].clone())
    };
    let before = fs::read_to_string(fleet.path("c.toml")).unwrap();

    let (code, text) = fleet.run("policy set --label tier=web bounce --save --dry-run");
    assert_eq!(
        (code, &*text),
        (
            0,
            "[1/2] a: shared -> bounce would fit, live\n[2/2] c: shared -> bounce would fit, live\n"
        )
    );
    assert_eq!(
        (policies(), fs::read_to_string(fleet.path("c.toml")).unwrap()),
        (["shared"; 3].map(Value::from), before.clone())
    );

    let set = fleet.json("policy set --label tier=web --parallel 2 --save bounce,cap=64");
    assert_eq!(outcomes(set), (0, json!(["done", "done"])));
    assert_eq!(policies(), ["bounce,cap=64", "shared", "bounce,cap=64"]);
    assert_eq!(
        fs::read_to_string(fleet.path("c.toml")).unwrap(),
        before.replace("'shared'", "\"bounce,cap=64\"")
    );
    assert_eq!(fleet.run("policy set --label tier=none bounce").0, 3);
}

#[test]
fn it_stops_after_so_many_failures_and_its_exit_code_tells_their_kind() {
    let fleet = Fleet::new();
    let [_first, hung, _last] = ["a", "b", "c"].map(|name| fleet.launch(name, ""));
    fs::write(fleet.path("a.toml"), "version = 9").unwrap();
    assert_eq!(outcomes(fleet.json("policy set a c --save shared")), (3, json!(["refused", null])));
    assert_eq!(fleet.json("status a").1["requested_policy"], "bounce");
    assert_eq!(
        outcomes(fleet.json("policy set absent c --max-failures 2 shared")),
        (1, json!(["failed", "done"]))
    );
    hung.signal(Signal::STOP);
    assert_eq!(
        outcomes(fleet.json("policy set b --save --timeout 50ms shared")),
        (4, json!(["timed-out"]))
    );
}

#[test]
fn limits_of_host_and_file_refuse_by_name_and_a_refusal_leaves_the_file_as_it_was() {
    let fleet = Fleet::new();
    let host =
        "version = 1\n[limits]\nmax_pinned = '64M'\npolicies = ['bounce', 'shared', 'persistent']";
    fs::write(fleet.path("host.toml"), host).unwrap();
    let own =
        "policy = 'shared'\n[limits]\nmax_pinned = '1G'\npolicies = 'shared, bounce, direct-map'";
    let _tenant = fleet.launch("a", own);
    let before = fs::read(fleet.path("a.toml")).unwrap();
    for policy in ["persistent", "direct-map"] {
        let (code, text) = fleet.run(&format!("policy set a --save {policy}"));
        assert!(code == 3 && text.contains(&format!("[limits] does not allow {policy}")), "{text}");
        assert_eq!(fs::read(fleet.path("a.toml")).unwrap(), before);
        assert_eq!(fleet.run(&format!("run --config a.toml --check --policy {policy}")).0, 1);
    }
    assert_eq!(fleet.run("policy set a bounce,max_pinned=2G").0, 0);
    let status = fleet.run("status a").1;
    assert!(status.contains("0.0 MiB of 64.0 MiB (max_pinned in [limits])"), "{status}");
}

#[test]
fn a_trial_ends_by_itself_unless_a_plain_switch_comes_first() {
    let fleet = Fleet::new();
    let _tenant = fleet.launch("a", "policy = 'shared'");
    let try_for = |policy: &str, time: u32| {
        let body = json!({ "policy": policy, "for_ms": time }).to_string();
        assert_eq!(fleet.request("a", "PUT", "/api/v1/tenant.set-policy", &body).0, 200);
    };
    let state = || {
        let status = fleet.json("status a").1;
        json!([status["requested_policy"], status["trial"]["back_to"]])
    };
    try_for("persistent", 3_600_000);
    assert_eq!(state(), json!(["persistent", "shared"]));
    try_for("bounce", 1);
    crate::fleet::wait_until(|| state() == json!(["shared", null]));
    try_for("persistent", 3_600_000);
    assert_eq!((fleet.run("policy set a bounce").0, state()), (0, json!(["bounce", null])));
}
