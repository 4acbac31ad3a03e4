//! Unmodified NIC drivers under each policy of the frontend.

use ringfence_lab::host::{self, E1000E, IGB, IGB_VF};
use ringfence_lab::{Guest, Launch, MIB, Nic, Status, wait_until};

/// Sends checked data through both NICs, and returns the status with both down.
fn carry_data(policy: &str, modules: &str) -> Status {
    let guest = Launch::new(policy).vcpus(2).device(IGB).device(E1000E).boot(modules);
    for address in [IGB, E1000E] {
        let nic = Nic::up(&guest, address);
        nic.assert_carries_data();
        nic.down();
    }
    let status = guest.status();
    assert_eq!(status.text("policy_in_force"), Some(policy));
    assert_eq!(status.count("host/refused") + status.count("guest/failures"), 0, "{status:?}");
    assert!(status.count("guest/maps/to_device") > 0 && status.count("guest/maps/from_device") > 0);
    guest.power_off();
    status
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
fn bounce_copies_every_buffer() {
    assert_eq!(carry_data_on("bounce", &[IGB, E1000E]).count("host/register_exits"), 0);
}

#[test]
fn persistent_whichever_module_loads_first() {
    for modules in ["ringfence igb e1000e", "igb e1000e ringfence"] {
        let status = carry_data("persistent", modules);
        assert!(status.count("guest/reuses") > 0);
    }
}

#[test]
fn direct_map_whichever_module_loads_first() {
    for modules in ["ringfence igb e1000e", "igb e1000e ringfence"] {
        let status = carry_data("direct-map", modules);
        assert_eq!(status.count("reachable_bytes"), 512 * MIB);
    }
}

#[test]
fn single_use_with_each_allocator() {
    for keys in [
        "",
        ",invalidation=deferred,allocator=eiovar",
        ",allocator=identity",
        ",invalidation=deferred,allocator=kmalloc",
    ] {
        let status = carry_data(&format!("single-use{keys}"), "ringfence igb e1000e");
        assert_eq!(status.count("guest/reuses"), 0);
    }
}

#[test]
fn shared_strict_leaves_nothing_reachable_once_the_nics_are_down() {
    let status = carry_data("shared", "ringfence igb e1000e");
    assert!(status.count("guest/reuses") > 0);
    assert_eq!(status.count("pinned_bytes") + status.count("reachable_bytes"), 0);
}

#[test]
fn shared_deferred_takes_back_unmaps() {
    let status = carry_data("shared,invalidation=deferred,delay=1s", "ringfence igb e1000e");
    assert!(status.count("guest/take_backs") > 0);
}
