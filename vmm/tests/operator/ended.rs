//! What `status`, `logs` and `wait` say of a tenant that has ended.

use std::fs;

use ringfence_openapi::assert_is;

use crate::fleet::{Fleet, wait_until};

#[test]
fn a_tenant_answers_after_its_end_until_its_name_is_used_again() {
    let fleet = Fleet::new();
    for (lines, code) in [("cmdline = 'button'", 0), ("stop_timeout = 0", 4)] {
        let mut tenant = fleet.launch("t1", lines);
        assert!(fleet.json("status t1").1["ended"].is_null());
        assert_eq!((fleet.run("stop t1").0, tenant.0.wait().unwrap().code()), (code, Some(code)));

        let (failure, status) = fleet.json("status t1");
        assert_is(&status, "Status");
        assert_eq!((failure, &status["ended"]["exit_code"]), (1, &code.into()));
        assert!(status["guest_state"] == "off" && status["policy_in_force"].is_null());
        assert!(fleet.run("status t1").1.contains(&format!("with {code}")));
        assert_eq!(fleet.run("wait t1").0, code);
        for line in ["logs t1", "logs t1 --follow"] {
            assert_eq!(fleet.run(line), (0, "the fake guest runs\n".into()));
        }
        assert_eq!(fleet.run("list --json").1, "[]\n");
    }
    // A job that could not start must not look like the one before it.
    assert_eq!(fleet.run("run --config t1.toml --device fe:1f.6").0, 1);
    let (code, text) = fleet.run("wait t1");
    assert!(code == 1 && text.contains("is not a PCI device"), "{text}");
    assert_eq!(fleet.run("logs t1"), (0, String::new()));
}

#[test]
fn a_killed_tenant_leaves_its_console_and_only_the_latest_tenants_are_kept() {
    let fleet = Fleet::new();
    let tenant = fleet.launch("t1", "");
    wait_until(|| fs::read(fleet.path("run/t1.last-console")).is_ok_and(|it| !it.is_empty()));
    drop(tenant);
    wait_until(|| fleet.run("wait t1").1.contains("as when it is killed"));
    assert_eq!(fleet.run("logs t1").1, "the fake guest runs\n");

    for number in 0..100 {
        fs::write(fleet.path(&format!("run/job{number}.last-status")), "").unwrap();
    }
    let _next = fleet.launch("t2", "");
    assert!(!fleet.path("run/t1.last-console").exists());
    assert!(fleet.path("run/job0.last-status").exists());
}
