//! `poll=`.

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{Edu, Launch, Nic};

#[test]
fn most_requests_cost_no_exit_and_an_unmap_still_stops_dma() {
    let guest = Launch::new("single-use,poll=1s").device(IGB).device(EDU).boot("ringfence igb edu");
    let (nic, edu, before) = (Nic::up(&guest, IGB), Edu::of(&guest, EDU), guest.status());
    nic.assert_carries_data();
    let after = guest.status();
    let exits = after.since(&before, "host/exits") + after.since(&before, "host/register_exits");
    assert!(2 * exits < after.since(&before, "host/requests"), "{before:?}\n{after:?}");

    let buffer = edu.map_new_page();
    assert!(edu.can_write(&buffer));
    edu.unmap(&buffer);
    assert!(!edu.can_write(&buffer));
    guest.power_off();
}

/// KVM counts only those that reach user space.
fn mmio_exits() -> u64 {
    host::sh("cat /sys/kernel/debug/kvm/mmio_exits").parse().unwrap()
}

mod long {
    use super::*;

    #[test]
    fn checked_descriptors_cost_no_exit_to_user_space_and_work_while_the_poller_sleeps() {
        let guest =
            Launch::new("software,poll=1s").device(IGB).device(EDU).boot("ringfence igb edu");
        let (nic, edu) = (Nic::up(&guest, IGB), Edu::of(&guest, EDU));
        let exits_for_data = || {
            let before = mmio_exits();
            nic.assert_carries_data();
            mmio_exits() - before
        };
        // igb reads its PHY once, within three seconds of the link's coming up, and that takes 80 exits.
        guest.sh("sleep 3");
        // The poller has gone to sleep meanwhile.
        nic.assert_carries_data();
        let polled = exits_for_data();
        let buffer = edu.map_new_page();
        assert!(edu.can_write(&buffer) && !edu.can_write(&buffer));

        guest.switch_to("software,poll=10us");
        nic.assert_carries_data();
        guest.switch_to("software");
        let unpolled = exits_for_data();
        let is_embedded = guest.status().text("engine") == Some("embedded");
        assert!(!is_embedded || 4 * polled < unpolled, "{polled} against {unpolled}");
        guest.power_off();
    }
}
