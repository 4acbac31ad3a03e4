//! A tenant without root, and what it does about DMA that the host IOMMU blocked.

use std::process::Command;

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Direction, Edu, Guest, Launch, PAGE, Process, wait_until};
use ringfence_openapi::assert_is;
use serde_json::Value;

const NOBODY: [&str; 6] = [
    "prlimit",
    "--memlock=268435456",
    "setpriv",
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
];

#[test]
fn faults_are_unknown_without_the_reader_and_then_logged_or_acted_on() {
    let _allowed = host::change(
        &format!(
            "chmod 666 /dev/kvm; mkdir -p /run/ringfence; chown 65534 /run/ringfence; ringfence device bind --owner nobody {EDU}"
        ),
        "chmod 600 /dev/kvm; chown 0 /run/ringfence /dev/vfio/*",
    );
    let launch = |policy| Launch::new(policy).with("--device", "0:05.0");
    let mut refused = launch("single-use,on_fault=stop").spawn_under(&NOBODY);
    assert!(refused.wait() == Some(1) && refused.errors().contains("start ringfence-faults"));

    let launch = launch("single-use");
    let mut guest = Guest::new(launch.name(), launch.spawn_under(&NOBODY));
    guest.log_in("ringfence edu");
    assert!(guest.status().0["faults"].is_null());
    assert_eq!(
        host::ringfence(&format!("policy set {} shared,on_fault=quarantine", guest.name)).0,
        3
    );

    let _reader =
        Process::spawn(Command::new("ringfence").args(["host", "faults", "--group", "nogroup"]));
    wait_until("the tenant hears the reader", || guest.status().0["faults"] == 0);
    let events = Process::spawn(Command::new("ringfence").args(["events", &guest.name]));
    let edu = Edu::of(&guest, EDU);
    let held = edu.map_new_page();
    let stray = edu.receive(edu.alloc(1), PAGE, Direction::FromDevice, 0).address;
    // The kernel drops reports in a burst, so it takes as many tries as it takes.
    let make_fault = |command: &str, arguments: &[u64]| {
        let before = guest.status();
        wait_until("a fault is reported", || {
            edu.run(command, arguments);
            guest.status().since(&before, "faults") > 0
        });
    };
    make_fault("zero", &[stray]);
    events.expect("driver-started");
    events.expect("\n");
    let event: Value = serde_json::from_str(&events.expect("\n")).unwrap();
    assert_is(&event, "Event");
    assert_eq!(
        [&event["event"], &event["tenant"], &event["device"], &event["direction"]],
        ["fault", &guest.name, EDU, "write"]
    );
    assert_eq!(event["address"], stray);
    let heard = format!("dmesg | grep 'host blocked a DMA write at {stray:#x} by 0000:00:10.0'");
    wait_until("the guest has heard", || guest.try_sh(&heard).0);

    let works = || {
        let phys = edu.alloc(1);
        edu.changes(phys, || _ = edu.receive(phys, PAGE, Direction::FromDevice, 0))
    };
    assert!(works());
    guest.switch_to("single-use,on_fault=quarantine");
    // As a device would that ignores its bus mastering.
    let lands_regardless = || {
        host::sh(&format!("setpci -s {EDU} COMMAND=4:4"));
        edu.changes(held.phys, || host::make_edu_write(EDU, Some(held.address)))
    };
    assert!(lands_regardless());
    make_fault("copy", &[stray, stray]);
    events.expect("\"event\":\"quarantine\"");
    assert!(guest.status().device(EDU)["dma"] == "quarantined" && !works());
    wait_until("its mappings have gone", || guest.status().count("host_mappings") == 0);
    assert!(!lands_regardless());
    // The kernel's report of that must not come under the next policy.
    std::thread::sleep(std::time::Duration::from_secs(1));
    guest.switch_to("single-use,on_fault=stop");
    assert!(works() && edu.can_write(&held));

    guest.assert_no_kernel_warning();
    guest.process.send(&format!("while sleep 1; do {}; done", edu.line("zero", &[stray])));
    assert_eq!(guest.process.wait(), Some(1));
    assert!(guest.process.errors().contains("the tenant has on_fault=stop"));
}
