//! What `persistent` keeps, and when it lets go.

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Direction, Edu, Launch, PAGE, wait_until};

#[test]
fn a_hit_costs_no_exit_and_the_cap_evicts_only_idle_pages() {
    const CAP: u64 = 64;
    let guest =
        Launch::new(&format!("persistent,cap={CAP},idle=60min")).device(EDU).boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    let (busy, idle) = (edu.map_new_page(), edu.map_new_page());
    edu.unmap(&idle);

    let before = guest.status();
    assert_eq!(edu.map(idle.phys, PAGE, Direction::FromDevice).address, idle.address);
    edu.unmap(&idle);
    let after = guest.status();
    assert_eq!(after.requests_since(&before), 0);
    assert_eq!(after.since(&before, "guest/reuses/from_device"), 1);
    assert!(edu.can_write(&idle));

    let pages = edu.alloc(8 * CAP);
    for first in (0..8 * CAP).step_by(16) {
        assert_eq!(edu.run("hold", &[pages + first * PAGE, 16]), 16);
        edu.run("release", &[]);
    }
    wait_until("the cache is within its cap", || {
        guest.status().count("pinned_bytes") <= (1 + CAP) * PAGE
    });
    assert!(guest.status().count("guest/evictions") >= 7 * CAP);
    assert_eq!(guest.status().count("since_switch/evictions_when_idle"), 0);
    assert!(edu.can_write(&busy) && !edu.can_write(&idle));

    // More pages than the cap are in use, and one that is sent again and again still stays.
    edu.run("hold", &[pages, 4 * CAP]);
    let send = || edu.unmap(&edu.map(idle.phys, PAGE, Direction::ToDevice));
    send();
    let before = guest.status();
    (0..3).for_each(|_| send());
    assert_eq!(guest.status().since(&before, "guest/reuses/to_device"), 3);
    assert_eq!(guest.status().requests_since(&before), 0);
    guest.power_off();
}

#[test]
fn idle_pages_are_given_back() {
    let guest = Launch::new("persistent,idle=500ms").device(EDU).boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    let (busy, idle) = (edu.map_new_page(), edu.map_new_page());
    edu.run("hold", &[edu.alloc(100), 100]);
    assert_eq!(guest.status().count("pinned_bytes"), 102 * PAGE);
    edu.run("release", &[]);
    edu.unmap(&idle);

    wait_until("only the busy page is pinned", || guest.status().count("pinned_bytes") == PAGE);
    let evicted = ["at_cap", "when_idle"]
        .map(|cause| guest.status().count(&format!("since_switch/evictions_{cause}")));
    assert_eq!(evicted, [0, 101]);
    assert_eq!(host::pinned_kib(), 4, "the host's kernel must agree");
    assert!(edu.can_write(&busy) && !edu.can_write(&idle));
    guest.power_off();
}
