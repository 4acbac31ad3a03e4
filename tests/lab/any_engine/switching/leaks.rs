//! What a driver leaves mapped when it is unbound.

use ringfence_lab::host::{E1000E, EDU};
use ringfence_lab::{Direction, Edu, Launch, Nic, PAGE};

use super::refusals::assert_stays;

#[test]
fn it_is_unmapped_and_reported_and_prevents_no_switch() {
    let launch = Launch::new("direct-map").flag("--may-trap").device(EDU);
    let guest = launch.boot("ringfence edu");
    let mut edu = Edu::of(&guest, EDU);
    // This page outlasts the driver.
    let phys = edu.run("pin", &[]);
    let policies = ["direct-map", "persistent", "single-use", "bounce", "software"];
    for (leaked, policy) in (1..).zip(policies) {
        guest.switch_to(policy);
        let left = edu.map(phys, PAGE, Direction::FromDevice);
        assert!(edu.can_write(&left) || policy == "software", "{policy}");
        guest.excusing_dma_misuse(|| edu = Edu::in_place_of_its_driver(&guest, EDU));
        assert_eq!(guest.status().count("host/leaked_buffers"), leaked);
        assert!(!edu.can_write(&left), "{policy}");
    }
    assert!(guest.events().contains(r#""event":"leak""#));
    guest.switch_to("shared");
    assert_eq!(edu.reaches_a_buffer_and_beyond(edu.alloc(2)), [true, false]);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn e1000e_leaks_after_a_jumbo_frame_and_a_reload_mends_that() {
        let guest = Launch::new("direct-map").device(E1000E).boot("ringfence e1000e");
        let nic = Nic::up(&guest, E1000E);
        nic.change("ip link set $nic mtu 9000");
        guest.sh("ping -c 1 -s 2000 10.0.0.1");
        nic.change("ip link set $nic down");
        assert_stays(&guest, "bounce", 3, &format!("the driver of {E1000E} holds"));
        guest.excusing_dma_misuse(|| _ = guest.sh("rmmod e1000e; modprobe e1000e"));
        assert!(guest.status().count("host/leaked_buffers") > 0);
        let nic = Nic::up(&guest, E1000E);
        guest.switch_to("bounce");
        nic.assert_carries_data();
        guest.power_off();
    }
}
