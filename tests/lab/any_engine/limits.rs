//! Running out of pinned memory and of addresses.

use ringfence_lab::host::{E1000E, EDU};
use ringfence_lab::{Direction, Edu, Launch, MIB, Nic, PAGE};

#[test]
fn at_max_pinned_maps_fail_after_caches_are_emptied_and_traffic_recovers() {
    let launch = Launch::new("persistent,idle=60min,max_pinned=4M");
    let guest = launch.device(E1000E).device(EDU).boot("ringfence e1000e edu");
    let (edu, nic) = (Edu::of(&guest, EDU), Nic::up(&guest, E1000E));
    nic.assert_carries_data();
    let cached = edu.map_new_page();
    edu.unmap(&cached);

    let held = edu.run("hold", &[edu.alloc(1024), 1024]);
    let status = guest.status();
    assert!((512..1024).contains(&held), "{held} pages fit beside the NIC's");
    assert!(status.count("pinned_bytes") <= 4 * MIB);
    assert!(status.count("guest/failures") > 0 && status.count("host/refused_at_limit") > 0);
    assert_eq!(status.count("limits_hit/max_pinned"), status.count("limits_hit"));
    assert!(!edu.can_write(&cached), "an idle page stayed while a map failed");
    assert!(guest.process.errors().contains("raise max_pinned"));

    // The NIC's driver meets the failure too.
    guest.try_sh("ping -c 2 -W 1 -s 60000 10.0.0.1");
    assert!(guest.status().since(&status, "guest/failures") > 0);
    edu.run("release", &[]);
    nic.assert_carries_data();
    guest.power_off();
}

#[test]
fn the_limits_of_a_tenants_file_bind_the_policy_that_its_guest_names() {
    let file = "/tmp/limited.toml";
    std::fs::write(file, "version = 1\n[limits]\nmax_pinned = '2M'\n").unwrap();
    let launch = Launch::by_default().set("--config", file).cmdline("ringfence.policy=shared");
    let guest = launch.device(EDU).boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    let pages = edu.alloc(1024);
    for policy in ["shared", "single-use,max_pinned=1G"] {
        guest.switch_to(policy);
        assert!((256..=512).contains(&edu.run("hold", &[pages, 1024])), "{policy}");
        edu.run("release", &[]);
    }
    assert!(guest.process.errors().contains("raise max_pinned in [limits]"));
    assert!(guest.forecast("direct-map").contains("max_pinned in [limits] is 2M"));
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn a_device_that_has_used_all_its_addresses_gets_failures_and_then_recovers() {
        let launch = Launch::new("single-use,invalidation=deferred,batch=512,delay=60s");
        let guest = launch.device(EDU).boot("ringfence edu");
        let edu = Edu::of(&guest, EDU);
        edu.run("mask", &[24]);
        let (size, direction) = (MIB, Direction::FromDevice);
        let map = |phys| edu.try_run("map", &[phys, size, direction as u64]);
        // The first MiB has address 0, which is never given out.
        let addresses: Vec<_> = std::iter::from_fn(|| map(edu.alloc(256))).take(20).collect();
        assert_eq!(addresses.len(), 15);
        assert!(guest.status().count("limits_hit/addresses") > 0);

        // The unmap is only queued, so the next map has to flush it to find room.
        edu.run("unmap", &[addresses[7], size, direction as u64]);
        let phys = edu.alloc(256);
        assert_eq!(map(phys), Some(addresses[7]));
        assert!(edu.write_lands(addresses[7] + size - PAGE, phys + size - PAGE));
        guest.power_off();
    }
}
