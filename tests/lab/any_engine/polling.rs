//! `poll=`.

use ringfence_lab::host::{EDU, IGB};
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
