//! A guest that floods its queues, under a cap on the process's memory.

use std::time::Instant;

use ringfence_lab::{FlatTest, Process, Status, host, wait_until};
use rustix::process::Signal;

/// The guest's 32 MiB, the threads' stacks, and all that the process may need beside them.
const DATA_LIMIT: u64 = 64 << 20;
/// Each round of the guest ends once at a limit.
const ROUNDS: u64 = 3;

#[test]
fn the_process_stays_small_its_log_short_and_its_api_answers() {
    let tests = FlatTest::all_in("/lab/bare-metal");
    let test = tests.iter().find(|test| test.name == "flood").unwrap();
    let start = Instant::now();
    let mut tenant = Process::spawn(
        test.on_ringfence("32M")
            .args(test.key("extra_params").split(' '))
            .args(["--stop-timeout", "0"]),
    );
    host::sh(&format!("prlimit --pid {} --data={DATA_LIMIT}", tenant.id()));
    wait_until("it runs", || host::ringfence("status flooded").0 == 0);

    let mut most_mappings = 0;
    wait_until("it has been at each limit", || {
        let status = Status::of("flooded");
        most_mappings = status.count("host_mappings").max(most_mappings);
        status.count("host/refused_at_limit") >= ROUNDS
    });
    assert!(
        (1..=65_535).contains(&most_mappings) && Status::of("flooded").count("host/refused") > 2000
    );
    tenant.signal(Signal::TERM);
    // The guest never powers off, so it is cut off.
    assert_eq!(tenant.wait(), Some(4), "{}", tenant.errors());
    let log = tenant.errors();
    let (refusals, last_line) = log.trim_end().rsplit_once('\n').unwrap();
    assert!(last_line.contains("the guest was cut off"), "{log}");
    let allowed = 10 * (start.elapsed().as_secs() / 5 + 1);
    assert!(refusals.lines().count() as u64 <= allowed, "{log}");
    assert_eq!(host::pinned_kib(), 0);
}
