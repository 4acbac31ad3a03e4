//! Unmodified NIC drivers under each policy of the frontend.

use ringfence_lab::host::{E1000E, IGB};
use ringfence_lab::{Launch, MIB, Nic, Status};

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
