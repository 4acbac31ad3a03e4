//! Deferred invalidation: the window that it opens, and what closes it.

use ringfence_lab::host::EDU;
use ringfence_lab::{Direction, Edu, Guest, Launch, PAGE, wait_until};

fn boot(policy: &str, keys: &str) -> Guest {
    let policy = format!("{policy},invalidation=deferred,{keys}");
    Launch::new(&policy).vcpus(2).device(EDU).boot("ringfence edu")
}

#[test]
fn a_full_batch_is_one_exit_and_one_ioctl_on_its_own_vcpu() {
    let guest = boot("single-use", "batch=8,delay=60s");
    let [first, second] = [0, 1].map(|cpu| Edu::of(&guest, EDU).on_cpu(cpu));
    let (other, stale) = (second.map_new_page(), first.map_new_page());
    let pages = first.alloc(8);
    second.unmap(&other);
    first.unmap(&stale);
    first.run("hold", &[pages, 6]);
    first.run("release", &[]);
    assert!(first.can_write(&stale), "seven of eight: the window is open");

    let last = first.map(stale.phys, PAGE, Direction::FromDevice);
    assert_ne!(last.address, stale.address, "an address was reused before its flush");
    let before = guest.status();
    first.unmap(&last);
    let after = guest.status();
    let moved = ["host/unmap_ioctls", "host/unmaps", "host/flush_sizes/3"];
    assert_eq!(moved.map(|path| after.since(&before, path)), [1, 8, 1]);
    assert_eq!(after.requests_since(&before), 1);
    assert!(!first.can_write(&stale));
    assert!(first.can_write(&other), "the other vCPU's queue is its own");
    assert!((stale.address..=last.address).contains(&first.map_new_page().address));
    guest.power_off();
}

#[test]
fn idle_and_offline_vcpus_still_flush() {
    let guest = boot("single-use", "delay=2s");
    let edu = Edu::of(&guest, EDU);
    let set_online =
        |state: u8| guest.sh(&format!("echo {state} >/sys/devices/system/cpu/cpu1/online"));
    for goes_offline in [false, true, false] {
        let buffer = edu.on_cpu(1).map_new_page();
        assert!(edu.can_write(&buffer));
        edu.on_cpu(1).unmap(&buffer);
        set_online(u8::from(!goes_offline));
        // Only the host is asked, so nothing but the timer can make the guest flush.
        wait_until("the queue is flushed", || guest.status().count("host_mappings") == 0);
        assert!(!edu.can_write(&buffer));
        set_online(1);
    }
    guest.power_off();
}

#[test]
fn shared_takes_back_a_queued_unmap_from_another_vcpu() {
    let guest = boot("shared", "batch=4,delay=60s");
    let [first, second] = [0, 1].map(|cpu| Edu::of(&guest, EDU).on_cpu(cpu));
    let (wanted_again, unwanted) = (first.map_new_page(), first.map_new_page());
    let before = guest.status();
    first.unmap(&wanted_again);
    first.unmap(&unwanted);
    let again = second.map(wanted_again.phys + 512, 64, Direction::FromDevice);
    let after = guest.status();
    assert_eq!(again.address, wanted_again.address + 512);
    assert_eq!([after.requests_since(&before), after.since(&before, "guest/take_backs")], [0, 1]);

    first.run("hold", &[first.alloc(2), 2]);
    first.run("release", &[]);
    assert!(first.can_write(&again) && !first.can_write(&unwanted));
    guest.power_off();
}
