//! Figures that describe now, `policy advise`, and trials.

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Launch, Nic, wait_until};

#[test]
fn a_costly_tenant_is_advised_and_tries_that_and_its_figures_follow() {
    let guest = Launch::new("single-use").device(IGB).boot("ringfence igb");
    let run = |words: &str| host::ringfence(&words.replace("NAME", &guest.name));
    assert_eq!(run("policy advise NAME --for 1s").0, 3, "it is idle");
    Nic::up(&guest, IGB).start_endless_traffic();

    // On a busy machine, one watch may see too little of the traffic.
    let mut advice = serde_json::Value::Null;
    wait_until("it has seen a MiB", || {
        advice = run("policy advise NAME --for 4s").1;
        advice["causes"].to_string().contains("for each MiB")
    });
    assert!(advice["advised"] == "bounce", "{advice:#}");
    let cheapest = &advice["ranking"][0];
    assert!(
        cheapest["policy"] == "direct-map" && cheapest["gives_up"][0] == "bad address",
        "{advice:#}"
    );
    assert!(advice["load"]["bytes_out"].as_u64() > Some(0));

    let mut text = String::new();
    wait_until("it has enough to judge by", || {
        text = host::sh(&format!("ringfence policy advise --for 2s {} || true", guest.name));
        !text.is_empty()
    });
    println!("{text}");
    assert!(
        text.ends_with(&format!("ringfence policy set {} bounce --for 60s", guest.name)),
        "{text}"
    );

    let (code, trial) = run("policy set NAME bounce --for 16s");
    let count = |when: &str, name: &str| trial[when]["load"][name].as_u64().unwrap();
    assert!(code == 0 && trial["after"]["policy"] == "bounce", "{trial:#}");
    assert!(
        count("before", "bytes_copied") == 0 && count("after", "bytes_copied") > 0,
        "{trial:#}"
    );

    // The totals keep the trial's copies and reuse. The figures of now do not.
    wait_until("a second has passed", || {
        let status = guest.status();
        status.count("per_second/maps") > 0 && status.count("per_second/bytes_copied") == 0
    });
    let status = guest.status();
    assert_eq!(status.text("policy_in_force"), Some("single-use"));
    assert!(
        status.count("since_switch/reuses") == 0 && status.count("guest/reuses") > 0,
        "{status:?}"
    );
    assert!(status.count("guest/bytes_copied") > status.count("since_switch/bytes_copied"));
    guest.power_off();
}
