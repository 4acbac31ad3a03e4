//! A guest that stalls, lies or resets in the middle of a switch.

use std::time::Duration;

use ringfence_backend::iommu::{Outcome, wire};
use ringfence_backend::pci::PciFunction;
use ringfence_policies::nic::PROFILES;

use ringfence_rig::driver::{Driver, ENDPOINTS, PAGE};
use ringfence_rig::fake_nic::Rig;

const LONG: Duration = Duration::from_secs(60);

/// `guest` runs once the offer stands, and gets its generation.
fn switch(rig: &Rig, policy: &str, timeout: Duration, guest: impl FnOnce(u32)) -> Outcome {
    std::thread::scope(|scope| {
        let host = scope.spawn(|| rig.driver.iommu.switch(policy.parse().unwrap(), timeout));
        while rig.driver.offered() == 0 && !host.is_finished() {
            std::thread::yield_now();
        }
        guest(rig.driver.offered());
        host.join().unwrap()
    })
}

fn in_force(rig: &Rig) -> (String, bool) {
    let status = rig.driver.iommu.status();
    (status.policy_in_force.unwrap(), status.switching.is_some())
}

#[test]
fn nothing_widens_before_the_commit_and_no_commit_leaves_old_mappings() {
    let rig = Rig::new("single-use", PROFILES[0]);
    assert_eq!(rig.send(wire::OP_MAP, PAGE, 2, 0), wire::S_OK);
    let outcome = switch(&rig, "direct-map", LONG, |generation| {
        assert_eq!(rig.driver.step_switch(generation, wire::SWITCH_COMMIT, 2), wire::S_INVAL);
        assert_eq!(rig.driver.step_switch(generation, wire::SWITCH_BEGIN, 0), wire::S_OK);
        assert_eq!(rig.send(wire::OP_MAP_RAM, 1 << 32, 0, 0), wire::S_UNSUPP);
        assert_eq!(in_force(&rig), ("single-use".into(), true));
        let second = rig.driver.iommu.switch("bounce".parse().unwrap(), LONG);
        assert!(matches!(second, Outcome::Refused { .. }));
        assert_eq!(rig.driver.step_switch(generation, wire::SWITCH_COMMIT, 1), wire::S_INVAL);
    });
    assert!(matches!(outcome, Outcome::Refused { reason } if reason.contains("left mappings")));
    assert_eq!(in_force(&rig), ("single-use".into(), false));
}

#[test]
fn a_stall_before_the_commit_is_rolled_back_and_one_after_it_stays_open() {
    let rig = Rig::new("persistent", PROFILES[0]);
    let timed_out = rig.driver.iommu.switch("bounce".parse().unwrap(), Duration::ZERO);
    assert!(matches!(timed_out, Outcome::TimedOut { .. }));
    assert_eq!(rig.driver.step_switch(1, wire::SWITCH_BEGIN, 0), wire::S_NOENT);
    assert_eq!(in_force(&rig), ("persistent".into(), false));

    // Until the guest was quick enough to commit.
    let mut timeout = Duration::from_millis(50);
    while !in_force(&rig).1 {
        let outcome = switch(&rig, "software", timeout, |generation| {
            [wire::SWITCH_BEGIN, wire::SWITCH_COMMIT]
                .into_iter()
                .for_each(|it| _ = rig.driver.step_switch(generation, it, 0));
        });
        assert!(matches!(outcome, Outcome::TimedOut { .. }));
        timeout *= 2;
    }
    assert_eq!(in_force(&rig), ("software".into(), true));
    assert_eq!(rig.driver.step_switch(rig.driver.offered(), wire::SWITCH_END, 0), wire::S_OK);
    assert_eq!(in_force(&rig), ("software".into(), false));
}

#[test]
fn bypass_does_not_outlast_direct_map() {
    let driver = Driver::with("direct-map", 64);
    let (head, flags) = (wire::T_ATTACH.into(), wire::ATTACH_F_BYPASS);
    let bypass = wire::Attach { head, domain: 1, endpoint: ENDPOINTS[0], flags, reserved: 0 };
    let switch = || driver.iommu.switch("single-use".parse().unwrap(), LONG);
    assert_eq!(driver.send(bypass), wire::S_OK);
    assert!(matches!(switch(), Outcome::Refused { .. }));
    assert_eq!(driver.detach(1, ENDPOINTS[0]), wire::S_OK);
    assert!(matches!(switch(), Outcome::Done { .. }));
    assert_eq!([driver.send(bypass).into(), driver.hosts[0].bytes()], [wire::S_UNSUPP.into(), 0]);
}

#[test]
fn a_reset_ends_the_switch() {
    let rig = Rig::new("persistent", PROFILES[0]);
    let outcome = switch(&rig, "bounce", LONG, |_| rig.driver.pci.reset());
    assert!(matches!(outcome, Outcome::Refused { reason } if reason.contains("reset")));
    assert_eq!(rig.driver.iommu.policy().name(), "persistent");
}
