//! A tenant with an assigned NIC, in a cgroup that makes the host swap it.

mod long {
    use std::process::Command;
    use std::time::{Duration, Instant};

    use ringfence_lab::host::{self, E1000E, IGB, VIRTIO_NET};
    use ringfence_lab::{Cgroup, Launch, MIB, Nic, Process, add_zram, wait_until};

    const TEN_MINUTES: Duration = Duration::from_secs(600);

    /// Each guest has 512 MiB, uses over 300, and may have half of its RAM resident.
    #[test]
    fn checked_data_moves_for_ten_minutes() {
        let _swap = add_zram("2G");
        let cases = [
            ("persistent", IGB, "igb"),
            ("bounce", E1000E, "e1000e"),
            ("single-use", VIRTIO_NET, "virtio_net"),
        ];
        let tenants = cases.map(|(policy, device, driver)| {
            let cgroup = Cgroup::new(policy);
            cgroup.set("memory.max", "256M");
            let guest =
                cgroup.boot(&Launch::new(policy).device(device), &format!("ringfence {driver}"));
            guest.use_checked_memory(240);
            wait_until("status shows the swap", || {
                guest.status().count("host_memory/swapped_bytes") > 32 * MIB
            });
            (guest, cgroup, device)
        });
        let nics = tenants.each_ref().map(|(guest, _, device)| Nic::up(guest, device));
        let (conversations, start) = (nics.each_ref().map(Nic::start_conversation), Instant::now());
        while start.elapsed() < TEN_MINUTES {
            for ((guest, cgroup, _), nic) in tenants.iter().zip(&nics) {
                let faults = cgroup.count("memory.stat", "pgmajfault");
                guest.assert_memory_is_intact();
                assert!(
                    cgroup.count("memory.stat", "pgmajfault") > faults,
                    "nothing came from swap"
                );
                guest.sh("rm -f /tmp/sent");
                nic.assert_carries_data();
            }
        }
        conversations.into_iter().for_each(|it| it.assert_ends_whole());
        for (guest, cgroup, _) in tenants {
            assert_eq!(
                (cgroup.count("memory.events", "oom_kill"), guest.status().count("host/refused")),
                (0, 0)
            );
            guest.power_off();
        }
    }

    #[test]
    fn a_pin_that_waits_for_swap_blocks_neither_status_nor_a_stop() {
        let (_swap, cgroup) = (add_zram("1G"), Cgroup::new("swapped"));
        let launch = Launch::new("bounce").set("--stop-timeout", "0").device(IGB);
        let mut guest = cgroup.boot(&launch, "ringfence igb");
        guest.use_memory("swapped", 300);
        cgroup.set("memory.high", "150M");
        cgroup.set("memory.high", "max");
        // So slow that the pin would outlast every deadline.
        cgroup.set("io.max", &format!("{} riops=100", host::sh("cat /sys/block/zram0/dev")));
        let switch = ["policy", "set", &guest.name, "direct-map", "--timeout", "600s"];
        let _switch = Process::spawn(Command::new("ringfence").args(switch));
        let status = || host::ringfence(&format!("status {}", guest.name));
        wait_until("the pin waits", || status().1["busy"] == true);
        for _ in 0..5 {
            let (code, status) = status();
            assert_eq!((code, &status["switching"]["to"]), (0, &"direct-map".into()), "{status}");
        }
        assert_eq!(host::ringfence(&format!("stop {}", guest.name)).0, 4);
        assert_eq!(guest.process.wait(), Some(4));
        wait_until("the NIC is free", || !host::is_in_use(IGB));
    }
}
