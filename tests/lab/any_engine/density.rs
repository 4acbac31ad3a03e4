//! Memory that goes back to the host, by free page reporting and by a target size.

use std::time::{Duration, Instant};

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{Cgroup, Edu, Guest, Launch, MIB, Nic, REPORTING, assert_becomes, wait_until};

/// Its mappings stay until something takes them away.
const PERSISTENT: &str = "persistent,idle=3600s";

fn reporting(policy: &str, memory: &str) -> Launch {
    Launch::new(policy).set("--memory", memory).set("--balloon", REPORTING).device(IGB)
}

/// The guest uses so many MiB and frees them. Linux reports only whole free blocks of 2 MiB, and
/// how many it has depends on where it has put its other pages. The host has to get every one.
/// Returns the time that it took, and the MiB that came back.
fn free_and_await_every_block(
    guest: &Guest,
    cgroup: &Cgroup,
    mib: u64,
    while_used: impl Fn(),
) -> (Duration, u64) {
    /// What the tenant's processes need for themselves.
    const OWN_MIB: u64 = 8;
    /// Linux reports nothing of a zone as small as the lowest one.
    const FREE_BLOCKS: &str =
        "awk '$4 != \"DMA\" { mib += 2 * $14 + 4 * $15 } END { print mib }' /proc/buddyinfo";
    guest.use_memory("freed", mib);
    while_used();
    let (ram, before) = (guest.status().count("memory_bytes") / MIB, cgroup.used_mib());
    let start = Instant::now();
    guest.free_memory("freed");
    assert_becomes("the MiB of free blocks that the host still backs", 0, || {
        (cgroup.used_mib() + guest.number(FREE_BLOCKS)).saturating_sub(ram + OWN_MIB)
    });
    let back = before - cgroup.used_mib();
    assert!(back > mib / 2, "only {back} MiB were in free blocks, which proves little");
    (start.elapsed(), back)
}

/// By the host kernel's account, and by status.
fn assert_freed_memory_goes_back(guest: &Guest, cgroup: &Cgroup, mib: u64) -> (Duration, u64) {
    let await_status =
        || wait_until("status shows it", || guest.resident_mib().abs_diff(cgroup.used_mib()) < 32);
    let outcome = free_and_await_every_block(guest, cgroup, mib, await_status);
    await_status();
    outcome
}

/// The exit code, and the reason for a failure.
pub fn resize(guest: &Guest, words: &str) -> (i32, String) {
    let (code, report) = host::ringfence(&format!("resize {} {words}", guest.name));
    (code, report["reason"].as_str().unwrap_or_default().into())
}

#[test]
fn freed_memory_goes_back_under_traffic_and_a_device_follows_the_new_pages() {
    let cgroup = Cgroup::new("dense");
    let guest = cgroup.boot(&reporting(PERSISTENT, "size=512M").device(EDU), "ringfence igb edu");
    let nic = Nic::up(&guest, IGB);
    guest.use_checked_memory(8);
    nic.start_echo();
    assert_freed_memory_goes_back(&guest, &cgroup, 200);

    let status = guest.status();
    assert_eq!(status.count("host_memory"), 512 * MIB);
    let frames = status.count("pinned_frames");
    assert!((1..=status.count("reachable_bytes") / 4096).contains(&frames), "{status:?}");
    assert!(Edu::of(&guest, EDU).reaches_a_block_that_was_given_back());
    nic.assert_echo_ends_whole();
    guest.assert_memory_is_intact();
    assert_eq!(guest.status().count("host/refused"), 0);

    wait_until("what that search has touched is back", || cgroup.used_mib() < 300);
    // All RAM is pinned only where there is memory for it.
    cgroup.set("memory.max", "400M");
    assert!(guest.forecast("direct-map").contains("the cgroup /dense has"));
    assert_eq!(host::ringfence(&format!("policy set {} direct-map", guest.name)).0, 3);
    nic.assert_carries_data();
    guest.power_off();
}

#[test]
fn a_guest_is_resized_and_keeps_its_data() {
    let cgroup = Cgroup::new("resized");
    let guest = cgroup.boot(&Launch::by_default().device(IGB), "igb");
    assert!(resize(&guest, "256M").1.contains("ringfence.ko"));
    guest.sh("modprobe ringfence");
    let nic = Nic::up(&guest, IGB);
    guest.use_checked_memory(8);
    guest.use_memory("freed", 300);
    guest.free_memory("freed");
    let (conversation, total) = (nic.start_conversation(), guest.total_mib());
    assert!(cgroup.used_mib() > 350, "nobody has asked for memory back yet");

    assert_eq!(resize(&guest, "256M --timeout 150s"), (0, "".into()));
    assert_eq!(guest.total_mib(), total - 256);
    assert!(cgroup.used_mib() < 256 + 24, "{}", cgroup.used_mib());
    assert!(guest.forecast("direct-map").contains("the balloon takes 256M"));
    assert_eq!(resize(&guest, "1G").0, 3);
    // The guest gives no more than it can spare, and lives.
    assert_eq!(resize(&guest, "8M --timeout 2s").0, 4);
    conversation.assert_ends_whole();

    assert_eq!(resize(&guest, "512M --timeout 150s").0, 0);
    assert_eq!(guest.total_mib(), total);
    guest.use_memory("again", 300);
    guest.assert_memory_is_intact();
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn every_policy_but_direct_map_gives_600_mib_back() {
        let cgroup = Cgroup::new("dense");
        let launch = reporting("direct-map", "size=1G");
        let guest = cgroup.boot(&launch.flag("--may-trap"), "ringfence igb");
        let nic = Nic::up(&guest, IGB);
        guest.use_checked_memory(32);
        assert!(guest.status().0["balloon"]["reason"].as_str().unwrap().contains("pins all RAM"));
        assert_eq!(resize(&guest, "512M").0, 3);
        nic.start_echo();
        let others = [
            "bounce",
            "recycle",
            PERSISTENT,
            "persistent,granule=2M",
            "shared,invalidation=deferred",
            "shared",
            "single-use",
            "software",
        ];
        for policy in others {
            guest.switch_to(policy);
            wait_until("what direct-map pinned is back", || cgroup.used_mib() < 400);
            println!("{policy}: {:.0?}", assert_freed_memory_goes_back(&guest, &cgroup, 600));
            guest.assert_memory_is_intact();
            if policy == PERSISTENT {
                guest.switch_to("direct-map");
                assert!(cgroup.used_mib() >= 1024);
            }
        }
        nic.assert_echo_ends_whole();
        guest.power_off();
    }

    #[test]
    fn a_balloon_outlasts_a_sleep_and_a_reboot_and_yields_to_the_guests_need() {
        let launch = Launch::new(PERSISTENT).set("--balloon", "size=256M,deflate_on_oom=on");
        let guest = launch.device(IGB).boot("ringfence igb");
        let held = || guest.status().count("balloon/held_bytes");
        let await_balloon = || assert_becomes("the balloon", 256 * MIB, held);
        await_balloon();
        guest.nap();
        await_balloon();
        guest.process.send("reboot -f");
        guest.log_in("ringfence igb");
        await_balloon();
        guest.sh("mkdir /big; mount -t tmpfs -o size=1G big /big");
        guest.sh("dd if=/dev/zero of=/big/file bs=1M count=280 2>&1");
        assert!(held() < 256 * MIB);
        guest.sh("rm /big/file");
        await_balloon();
        Nic::up(&guest, IGB).assert_carries_data();
        guest.unload_frontend();
        guest.use_memory("all", 300);
        guest.power_off();
    }

    #[test]
    fn a_guest_without_a_device_gives_memory_back_too() {
        let cgroup = Cgroup::new("dense");
        let guest = cgroup
            .boot(&Launch::by_default().set("--balloon", REPORTING), "ringfence virtio_balloon");
        free_and_await_every_block(&guest, &cgroup, 200, || {});
        guest.power_off();
    }

    #[test]
    fn a_guest_that_is_larger_than_its_host_is_refused_direct_map() {
        let guest =
            Launch::new("bounce").set("--memory", "size=16G").device(IGB).boot("ringfence igb");
        assert!(guest.forecast("direct-map").contains("the host has"));
        assert_eq!(host::ringfence(&format!("policy set {} direct-map", guest.name)).0, 3);
        Nic::up(&guest, IGB).assert_carries_data();
        guest.power_off();
    }
}
