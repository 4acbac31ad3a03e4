//! A host with 39 address bits and 1024 mappings for each container, with buses that can be reset, and with two NUMA nodes.

use ringfence_lab::host::{self, E1000E, E1000E_ON_A_PORT, EDU, IGB, inject_pcie_error};
use ringfence_lab::{Edu, Launch, Nic, wait_until};

use crate::bad_input::assert_refused;
use crate::preparing::check;

mod numa;

const WITH_ATS: &str = "0000:03:00.0";
const MARK: u32 = 0x5ec2_e75e;

#[test]
fn at_the_entry_limit_maps_fail_and_traffic_recovers() {
    let guest = Launch::new("persistent").device(IGB).device(EDU).boot("ringfence igb edu");
    let (edu, nic) = (Edu::of(&guest, EDU), Nic::up(&guest, IGB));
    // Credit for doorbell-ordered maps holds back up to a quarter.
    for (policy, fit) in
        [("persistent", 1024..=1024), ("single-use,invalidation=deferred", 768..=1024)]
    {
        guest.switch_to(policy);
        for _ in 0..2 {
            // Fresh pages fit only once the last round's have left the cache or the queue.
            for pages in [1024, 1] {
                let held = edu.run("hold", &[edu.alloc(pages), pages]);
                assert!(fit.contains(&held), "{policy}: {held} pages are mapped");
            }
            edu.run("release", &[]);
        }
        let buffer = edu.map_new_page();
        assert!(edu.can_write(&buffer));
        edu.unmap(&buffer);
        assert!(guest.process.errors().contains("dma_entry_limit"));

        // A ring that cannot be filled, and then one that can.
        let before = guest.status();
        guest.sh(&format!("ethtool -G {} rx 2048", nic.interface));
        assert!(guest.status().since(&before, "guest/failures") > 0);
        guest.sh(&format!("ethtool -G {} rx 256", nic.interface));
        Nic::up(&guest, IGB).assert_carries_data();
    }
    let report = host::ringfence("host check").1;
    assert!(check(&report, "mapping limit").starts_with("warning echo 65535"), "{report}");
    guest.power_off();
}

#[test]
fn the_stock_driver_keeps_within_the_hosts_addresses() {
    let guest =
        Launch::new("single-use").cmdline("iommu.forcedac=1").device(EDU).boot("virtio_iommu edu");
    let edu = Edu::of(&guest, EDU);
    let buffer = edu.map_new_page();
    assert!((1 << 32..1 << 39).contains(&buffer.address) && edu.can_write(&buffer), "{buffer:x?}");
    guest.power_off();
}

#[test]
fn the_kmalloc_allocator_is_refused_with_the_reason() {
    let launch = Launch::new("single-use,allocator=kmalloc").device(EDU);
    assert_refused(&launch, &[], ["the host IOMMU has 39", "allocator=magazines"]);
}

#[test]
fn exact_requests() {
    crate::bare_metal::run_group("narrow");
}

/// What a register of an e1000e holds for a tenant, after its last tenant wrote a mark there.
fn rss_key_of_the_next_tenant(address: &str) -> u32 {
    let start = || {
        let launch = Launch::by_default().set("--memory", "size=128M").device(address);
        // A guest that never gets to its devices.
        let tenant =
            launch.set("--kernel", "/lab/bare-metal/idle.flat").without("--initramfs").spawn();
        wait_until("it runs", || host::ringfence("list").1[0]["engine"] == "embedded");
        tenant
    };
    let key = |value: &str| {
        let bar = format!("$(head -c 18 {}/resource)", host::sysfs(address));
        host::sh(&format!(
            "setpci -s {address} COMMAND=2; busybox devmem $(({bar} + 0x5c80)) 32 {value}"
        ))
    };
    let first = start();
    key(&MARK.to_string());
    drop(first);
    let _second = start();
    u32::from_str_radix(&key("")[2..], 16).unwrap()
}

#[test]
fn a_tenant_that_has_a_whole_bus_gets_its_reset() {
    assert_eq!(rss_key_of_the_next_tenant(E1000E_ON_A_PORT), 0);
    assert_eq!(
        rss_key_of_the_next_tenant(E1000E),
        MARK,
        "pm clears it too, so this proves nothing"
    );
    let listed = host::sh("ringfence device list");
    assert!(
        listed.matches("none, or bus with 0000:02:00.0 and 0000:02:00.1").count() == 2,
        "{listed}"
    );

    let launch = Launch::by_default().device("0000:02:00.0").device("0000:02:00.1");
    let _tenant = launch.spawn_under(&["env", "-u", "RINGFENCE_HOST_CONFIG"]);
    wait_until("it runs", || host::ringfence(&format!("status {}", launch.name())).0 == 0);
}

#[test]
fn a_pcie_error_stops_the_tenant_and_says_so() {
    let launch = Launch::idle().device(E1000E_ON_A_PORT);
    let mut tenant = launch.spawn_in_background();
    let events = launch.attend("events");
    events.expect("booted");
    inject_pcie_error(1, 0);
    events.expect("device-error");
    assert!(
        tenant.wait() == Some(1) && tenant.errors().contains("has had a PCIe error"),
        "{}",
        tenant.errors()
    );
}

#[test]
fn a_device_with_ats_is_refused_unless_the_host_allows_it() {
    host::sh(&format!("ringfence device bind --force {WITH_ATS}"));
    let launch = Launch::for_disks().device(WITH_ATS);
    assert_refused(&launch, &[], ["has ATS enabled", "pci=noats"]);
    let verdict = check(&host::ringfence("host check").1, &format!("ATS of {WITH_ATS}"));
    assert!(verdict.starts_with("failed boot with pci=noats"), "{verdict}");

    host::sh("{ cat /lab/host.toml; echo 'allow_ats = true'; } >/tmp/ats.toml");
    let _tenant = launch.spawn_under(&["env", "RINGFENCE_HOST_CONFIG=/tmp/ats.toml"]);
    launch.await_answer();
}

#[test]
fn a_neighbours_pcie_error_does_not_stop_a_tenant() {
    let launch = Launch::idle().device(E1000E_ON_A_PORT);
    let mut tenant = launch.spawn_in_background();
    launch.attend("events").expect("booted");
    inject_pcie_error(0, 0xa);
    wait_until("it has heard of it", || tenant.errors().contains("a neighbour's PCIe error"));
    assert!(!tenant.has_ended());
}

/// The packaged pair of units after a PCIe error.
mod restarting {
    use super::*;
    use crate::external::systemd::Container;

    #[test]
    fn on_cloud_hypervisor() {
        let container = Container::boot(&Container::settings(E1000E_ON_A_PORT));
        assert_eq!(container.systemctl("start ringfence-vmm@t1"), "");
        let process = || {
            let status = container.status();
            status["pid"].as_u64().filter(|_| status["guest_state"] == "running")
        };
        wait_until("the guest listens to its button", || {
            host::sh("cat /tmp/unit.log").contains("lab guest ready")
        });
        let first = process().unwrap();
        inject_pcie_error(1, 0);
        wait_until("the pair has started again", || process().is_some_and(|pid| pid != first));
        wait_until("it names the VMM", || container.status()["vmm_version"].is_string());
    }
}
