//! A tenant with an assigned NIC, in a cgroup that makes the host swap it.

use std::process::Command;
use std::time::{Duration, Instant};

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Cgroup, Guest, Launch, MIB, Nic, Process, add_zram, wait_until};

/// The guest has 512 MiB, uses over 300, and may have half of its RAM resident.
fn move_data_while_swapped(policy: &str, time: Duration) {
    let (_swap, cgroup) = (add_zram("1G"), Cgroup::new("swapped"));
    cgroup.set("memory.max", "256M");
    let guest = cgroup.boot(&Launch::new(policy).device(IGB), "ringfence igb");
    let nic = Nic::up(&guest, IGB);
    guest.use_checked_memory(240);
    wait_until("status shows the swap", || {
        guest.status().count("host_memory/swapped_bytes") > 64 * MIB
    });
    let (conversation, start) = (nic.start_conversation(), Instant::now());
    while start.elapsed() < time {
        let faults = cgroup.count("memory.stat", "pgmajfault");
        guest.assert_memory_is_intact();
        assert!(cgroup.count("memory.stat", "pgmajfault") > faults, "nothing came from swap");
        guest.sh("rm -f /tmp/sent");
        nic.assert_carries_data();
    }
    conversation.assert_ends_whole();
    assert_eq!(
        (cgroup.count("memory.events", "oom_kill"), guest.status().count("host/refused")),
        (0, 0)
    );
    guest.power_off();
}

/// Such that it would take the pin far longer than any test's deadline.
fn slow_swap_down(cgroup: &Cgroup, guest: &Guest) {
    guest.use_checked_memory(300);
    cgroup.set("memory.max", "64M");
    cgroup.set("memory.max", "max");
    cgroup.set("io.max", &format!("{} riops=100", host::sh("cat /sys/block/zram0/dev")));
}

mod long {
    use super::*;

    const TEN_MINUTES: Duration = Duration::from_secs(600);

    #[test]
    fn persistent_moves_checked_data() {
        move_data_while_swapped("persistent", TEN_MINUTES);
    }

    #[test]
    fn bounce_moves_checked_data() {
        move_data_while_swapped("bounce", TEN_MINUTES);
    }

    #[test]
    fn single_use_moves_checked_data() {
        move_data_while_swapped("single-use", TEN_MINUTES);
    }

    #[test]
    fn a_pin_that_waits_for_swap_blocks_neither_status_nor_a_stop() {
        let (_swap, cgroup) = (add_zram("1G"), Cgroup::new("swapped"));
        let launch = Launch::new("bounce").set("--stop-timeout", "0").device(IGB);
        let mut guest = cgroup.boot(&launch, "ringfence igb");
        slow_swap_down(&cgroup, &guest);
        let _switch = Process::spawn(Command::new("ringfence").args([
            "policy",
            "set",
            &guest.name,
            "direct-map",
            "--timeout",
            "600s",
        ]));
        let status = || host::ringfence(&format!("status {}", guest.name));
        wait_until("the pin waits", || status().1["busy"] == true);
        for _ in 0..5 {
            let (code, status) = status();
            assert_eq!((code, &status["switching"]["to"]), (0, &"direct-map".into()), "{status}");
        }
        guest.operate("stop");
        assert!(guest.process.wait().is_some());
        wait_until("the NIC is free", || !host::is_in_use(IGB));
    }
}
