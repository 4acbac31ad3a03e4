//! The last steps of docs/first-guest.md, on what `ci/lab/prepare-first-guest` has made by the others.

use std::process::Command;
use std::time::Duration;

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Launch, Process, Status};

const MANUAL: &str = include_str!("../../docs/first-guest.md");

pub fn run() {
    let steps = MANUAL.split("```sh\n").nth(3).unwrap().split("```").next().unwrap();
    let mut shell = Command::new("sh");
    let mut shell = Process::spawn(
        shell
            .args(["-ec", &format!("{steps}wait $!")])
            .current_dir("/lab/first-guest")
            .env("NIC", IGB),
    );
    let tenant = Launch::by_default().set("--name", "first");
    tenant.await_answer();
    // A whole distribution takes longer to boot here than any one step may.
    let log = tenant.attend("logs --follow");
    while !log.output().split("Cloud-init v.").any(|rest| rest.contains(" finished at ")) {
        assert_eq!(
            shell.wait_for(Duration::from_secs(2)),
            None,
            "{}{}",
            log.output(),
            shell.errors()
        );
    }

    let console = tenant.attend("console");
    for (line, answer) in [
        ("", "login: "),
        ("debian", "Password: "),
        ("lab", "$ "),
        ("sudo ping -c 3 -w 100 10.0.0.1", " 3 received"),
    ] {
        console.send(line);
        console.expect(answer);
    }
    let status = Status::of("first");
    assert!(
        status.text("policy_in_force") == Some("bounce") && status.count("guest/bytes_copied") > 0,
        "{status:?}"
    );
    console.send("sudo poweroff");
    assert_eq!(shell.wait(), Some(0), "{}", shell.errors());
    assert!(!host::is_in_use(IGB));
    println!("a cloud image gets to its network by the manual's steps");
}
