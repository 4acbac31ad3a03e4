//! Unmodified NIC drivers under each policy of the frontend.

use ringfence_lab::host::{self, E1000E, IGB, IGB_VF};
use ringfence_lab::{Guest, Launch, MIB, Nic, Status, wait_until};

fn boot(policy: &str, modules: &str) -> Guest {
    Launch::new(policy).vcpus(2).device(IGB).device(E1000E).boot(modules)
}

/// Sends checked data through both NICs, and returns the status before, and with both down again.
fn carry_data(guest: &Guest, policy: &str) -> (Status, Status) {
    guest.switch_to(policy);
    let before = guest.status();
    for address in [IGB, E1000E] {
        let nic = Nic::up(guest, address);
        nic.assert_carries_data();
        nic.down();
    }
    let status = guest.status();
    assert_eq!(status.count("host/refused") + status.count("guest/failures"), 0, "{status:?}");
    let maps = ["to", "from"].map(|way| status.since(&before, &format!("guest/maps/{way}_device")));
    assert!(!maps.contains(&0));
    (before, status)
}

/// Checked data, after each thing that makes a driver set its rings up anew.
fn carry_data_through_changes(guest: &Guest, address: &str) {
    let nic = Nic::up(guest, address);
    let offloads =
        guest.sh(&format!("ethtool -k {} | grep -E '^(tcp-seg|.x-check).*: on'", nic.interface));
    assert_eq!(offloads.lines().count(), 3, "{offloads}");
    nic.assert_carries_data();

    nic.change("ip link set $nic mtu 9000");
    let (bytes, packets) = (nic.statistic("rx_bytes"), nic.statistic("rx_packets"));
    nic.assert_carries_data();
    // Every other packet acknowledges ours.
    let average = (nic.statistic("rx_bytes") - bytes) / (nic.statistic("rx_packets") - packets);
    assert!(average > 1514, "no jumbo frames came: {average} bytes on average");

    nic.change("ethtool -G $nic rx 512 tx 128 && ip link set $nic down mtu 1500");
    nic.assert_carries_data();
    nic.down();
}

/// Returns the status, with every NIC down.
fn carry_data_on(policy: &str, addresses: &[&str]) -> Status {
    let launch =
        addresses.iter().fold(Launch::new(policy), |launch, address| launch.device(address));
    let guest = launch.vcpus(2).boot("igb e1000e igbvf ringfence");
    addresses.iter().for_each(|address| carry_data_through_changes(&guest, address));
    if addresses.contains(&IGB) {
        use_every_queue(&guest);
    }
    let status = guest.status();
    let mishaps = ["host/refused", "host/rejected", "guest/failures"].map(|it| status.count(it));
    assert_eq!(mishaps, [0; 3], "{status:?}");
    guest.power_off();
    status
}

fn use_every_queue(guest: &Guest) {
    let nic = Nic::up(guest, IGB);
    let idle = format!("ethtool -S {} | awk '/_queue_[01]_packets/ {{ print $2 }}'", nic.interface);
    let before = guest.sh(&idle);
    assert_eq!(before.lines().count(), 4);
    // Each connection is hashed to a pair of queues.
    wait_until("each queue has carried a packet", || {
        nic.send(20_000);
        guest.sh(&idle).lines().zip(before.lines()).all(|(now, before)| now != before)
    });
    nic.down();
}

fn carry_data_under_single_use(guest: &Guest, keys: &str) {
    let (before, after) = carry_data(guest, &format!("single-use{keys}"));
    assert_eq!(after.since(&before, "guest/reuses"), 0);
    assert_eq!(after.since(&before, "host/queued_maps") == 0, keys.contains("immediate"));
}

mod long {
    use super::*;

    #[test]
    fn bounce_traps_no_register() {
        assert_eq!(carry_data_on("bounce", &[IGB, E1000E]).count("host/register_exits"), 0);
    }

    #[test]
    fn single_use_and_shared() {
        let guest = boot("single-use", "ringfence igb e1000e");
        carry_data_under_single_use(&guest, "");

        let (before, after) = carry_data(&guest, "shared");
        assert!(after.since(&before, "guest/reuses") > 0);
        assert_eq!(after.count("pinned_bytes") + after.count("reachable_bytes"), 0);
        let (before, after) = carry_data(&guest, "shared,invalidation=deferred,delay=1s");
        assert!(after.since(&before, "guest/take_backs") > 0);
        guest.power_off();
    }

    #[test]
    fn persistent_and_direct_map_whichever_module_loads_first() {
        for (first, modules) in
            [("persistent", "igb e1000e ringfence"), ("direct-map", "ringfence igb e1000e")]
        {
            let guest = boot(first, modules);
            let (before, after) = carry_data(&guest, first);
            assert!(after.since(&before, "guest/reuses") > 0);
            assert_eq!(after.count("reachable_bytes") == 512 * MIB, first == "direct-map");
            guest.power_off();
        }
    }

    #[test]
    fn doorbells_are_trapped_for_a_ring_that_fills_and_let_go_when_its_pages_are_recycled() {
        ["shared,invalidation=deferred", "persistent"].into_iter().for_each(fill_a_ring);
    }

    fn fill_a_ring(policy: &str) {
        let guest = Launch::new(policy).vcpus(2).device(IGB).boot("ringfence igb");
        let is_trapped = || !guest.status().device(IGB)["trapped"].is_null();
        let can_change = guest.status().text("engine") == Some("embedded");
        assert!(!is_trapped());

        let nic = Nic::up(&guest, IGB);
        nic.change("ethtool -G $nic rx 4096");
        assert_eq!(guest.status().count("host/queued_maps") > 2048, can_change);
        wait_until("the doorbells are let go", || {
            nic.assert_carries_data();
            !is_trapped()
        });
        nic.assert_carries_data();
        let status = guest.status();
        assert_eq!(status.device(IGB)["faults"], 0, "{status:?}");
        assert_eq!(status.count("host/refused") + status.count("guest/failures"), 0);
        guest.power_off();
    }

    #[test]
    fn software_checks_every_descriptor_and_pins_little() {
        let status = carry_data_on("software", &[IGB, E1000E]);
        assert!(status.count("host/descriptors") > 4000 && status.count("pinned_bytes") < 32 * MIB);
        assert!(status.count("host/exits") < 100, "grants cost exits: {status:?}");
    }

    #[test]
    fn software_serves_a_virtual_function() {
        let _function = host::make_virtual_function();
        assert!(carry_data_on("software", &[IGB_VF]).count("host/descriptors") > 2000);
    }

    #[test]
    fn single_use_with_each_other_allocator() {
        let guest = boot("single-use,maps=receive", "ringfence igb e1000e");
        for keys in [
            ",invalidation=deferred,allocator=eiovar,maps=immediate",
            ",allocator=identity,maps=receive",
            ",invalidation=deferred,allocator=kmalloc,maps=receive",
        ] {
            carry_data_under_single_use(&guest, keys);
        }
        guest.power_off();
    }
}
