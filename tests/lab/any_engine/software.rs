//! What `software` pins, and for how long.

use ringfence_lab::host::EDU;
use ringfence_lab::{Edu, Launch, PAGE, wait_until};

#[test]
fn grants_cost_no_exit_and_pages_are_pinned_from_their_first_use_until_they_are_idle() {
    const CAP: u64 = 64;
    let launch = Launch::new(&format!("software,cap={CAP},idle=2s"));
    let guest = launch.device(EDU).boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    let (before, buffer) = (guest.status(), edu.map_new_page());
    assert_eq!(
        edu.run("hold", &[edu.alloc(2 * CAP), 2 * CAP]),
        2 * CAP,
        "the cap is for idle pages"
    );
    edu.run("release", &[]);
    assert_eq!(guest.status().count("host/maps"), 0);

    assert!(edu.can_write(&buffer));
    assert!(!edu.can_write(&buffer));
    let after = guest.status();
    assert_eq!(after.rejections_since(&before), [(Some("copy0"), buffer.address, "replay")]);
    edu.unmap(&buffer);
    assert_eq!([guest.status().requests_since(&before), after.count("host/maps")], [0, 1]);
    assert!(after.count("pinned_bytes") <= PAGE);
    wait_until("the page is given back", || guest.status().count("pinned_bytes") == 0);
    guest.power_off();
}
