//! A guest that stalls, lies or resets in the middle of a switch.

use std::time::Duration;

use ringfence_backend::iommu::status::{Direction, Fault};
use ringfence_backend::iommu::{Outcome, wire};
use ringfence_backend::pci::PciFunction;
use ringfence_policies::nic::PROFILES;
use ringfence_policies::{Exposure, Way};

use ringfence_rig::driver::{Driver, ENDPOINTS, PAGE};
use ringfence_rig::fake_nic::{ENDPOINT, Rig};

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

fn step(rig: &Rig, step: u32) -> u8 {
    rig.driver.step_switch(rig.driver.offered(), step, 0)
}

fn forecast(driver: &Driver, policy: &str) -> Result<Way, String> {
    driver.iommu.forecast(&policy.parse().unwrap()).map_err(|refusal| refusal.to_string())
}

#[test]
fn nothing_widens_before_the_commit_and_status_says_so_at_once_after_it() {
    let rig = Rig::new("single-use", PROFILES[0]);
    assert_eq!(rig.send(wire::OP_MAP, PAGE, 2, 0), wire::S_OK);
    let outcome = switch(&rig, "direct-map", LONG, |_| {
        assert_eq!(step(&rig, wire::SWITCH_COMMIT), wire::S_INVAL);
        assert_eq!(step(&rig, wire::SWITCH_BEGIN), wire::S_OK);
        assert_eq!(rig.send(wire::OP_MAP_RAM, 1 << 32, 0, 0), wire::S_UNSUPP);
        assert_eq!(in_force(&rig), ("single-use".into(), true));
        let second = rig.driver.iommu.switch("bounce".parse().unwrap(), LONG);
        assert!(matches!(second, Outcome::Refused { .. }));
        assert_eq!(step(&rig, wire::SWITCH_COMMIT), wire::S_OK);
        assert_eq!(in_force(&rig), ("direct-map".into(), true));
        assert_eq!(step(&rig, wire::SWITCH_END), wire::S_OK);
    });
    assert_eq!(outcome, Outcome::Done { pause_ms: 0, kept_in_place: 0 });
    assert!(rig.host.translate(PAGE).is_some(), "a buffer stays mapped through it");
}

#[test]
fn a_narrower_policy_is_named_and_its_limit_taken_only_once_the_wider_one_has_gone() {
    let rig = Rig::new("direct-map", PROFILES[0]);
    let (narrow, status) = ("bounce,max_pinned=64K", || rig.driver.iommu.status());
    assert_eq!(rig.send(wire::OP_MAP_RAM, 1 << 32, 0, 0), wire::S_OK);
    let outcome = switch(&rig, narrow, LONG, |_| {
        assert_eq!([wire::SWITCH_BEGIN, wire::SWITCH_COMMIT].map(|it| step(&rig, it)), [0; 2]);
        assert_eq!(rig.send(wire::OP_MAP, 0, 32, 0), wire::S_OK);
        rig.driver.report(ENDPOINT, 0, 5, 0);
        assert_eq!(status().draining, Some(5));
        assert_eq!(step(&rig, wire::SWITCH_END), wire::S_INVAL);
        assert_eq!(rig.send(wire::OP_UNMAP, 1 << 32, 1 << 20, 0), wire::S_OK);
        assert_eq!(step(&rig, wire::SWITCH_END), wire::S_NOMEM);
        assert_eq!(in_force(&rig), ("direct-map".into(), true));
        assert_eq!(rig.send(wire::OP_UNMAP, 0, 32, 0), wire::S_OK);
        rig.driver.report(ENDPOINT, 0, 2, 0);
        assert_eq!(step(&rig, wire::SWITCH_END), wire::S_OK);
    });
    assert_eq!(outcome, Outcome::Done { pause_ms: 0, kept_in_place: 2 });
    assert_eq!((in_force(&rig), status().draining), ((narrow.into(), false), None));
    assert_eq!(rig.send(wire::OP_MAP, 0, 32, 0), wire::S_NOMEM);
}

#[test]
fn descriptors_are_checked_only_in_a_domain_without_mappings() {
    let rig = Rig::new("single-use", PROFILES[0]);
    assert_eq!(rig.send(wire::OP_MAP, PAGE, 2, 0), wire::S_OK);
    let outcome = switch(&rig, "software", LONG, |_| {
        assert_eq!(step(&rig, wire::SWITCH_BEGIN), wire::S_OK);
        assert_eq!(step(&rig, wire::SWITCH_COMMIT), wire::S_INVAL);
    });
    assert!(matches!(outcome, Outcome::Refused { reason } if reason.contains("left mappings")));
    assert_eq!(in_force(&rig), ("single-use".into(), false));
}

#[test]
fn the_forecast_knows_the_frontend_and_its_drivers() {
    let rig = Rig::new("direct-map", PROFILES[0]);
    let ways = ["direct-map", "bounce", "software"].map(|to| forecast(&rig.driver, to).unwrap());
    assert_eq!(ways, [Way::Live, Way::Drain, Way::Restart]);
    rig.driver.report(ENDPOINT, Exposure::PAGES.bits(), 0, 0);
    assert_eq!(forecast(&rig.driver, "bounce"), Ok(Way::Drain));
    assert!(forecast(&rig.driver, "software").unwrap_err().contains("driver of nic holds"));
    rig.driver.report(ENDPOINT, Exposure::ALL.bits(), 0, 0);
    assert!(forecast(&rig.driver, "bounce").is_err());
}

#[test]
fn a_frontend_of_version_1_is_refused_by_name_until_a_later_one_starts() {
    let driver = Driver::default();
    driver.start(true);
    assert_eq!(driver.hello_as(1, !0, wire::HELLO_F_SWITCH), wire::S_UNSUPP);
    driver.start(true);
    let status = driver.iommu.status();
    assert!(status.reason.unwrap().contains("ringfence.ko speaks version 1"));
    assert_eq!(status.policy_in_force, None);
    assert_eq!(driver.hello_as(wire::VERSION.into(), !0, wire::HELLO_F_SWITCH), wire::S_OK);
    assert_eq!(driver.iommu.status().reason, None);
}

#[test]
fn the_keys_that_only_the_host_acts_on_change_without_the_guest() {
    for policy in ["single-use", "software", "direct-map"] {
        let rig = Rig::new(policy, PROFILES[0]);
        rig.driver.iommu.set_hears_faults(true);
        let next = format!("{policy},max_pinned=1G,on_fault=stop");
        let outcome = rig.driver.iommu.switch(next.parse().unwrap(), Duration::ZERO);
        assert!(matches!(outcome, Outcome::Done { .. }), "{policy}: {outcome:?}");
        assert_eq!(rig.driver.iommu.status().pin_limit_bytes, Some(1 << 30));
    }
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
    assert_eq!(in_force(&rig), ("persistent".into(), true));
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

#[test]
fn credit_counts_against_a_lower_limit() {
    let rig = Rig::new("single-use,maps=doorbell", PROFILES[0]);
    assert_eq!(rig.send(wire::OP_MAP_QUEUE, 0, 1, 64 * PAGE), wire::S_OK);
    let lower = "single-use,maps=doorbell,max_pinned=8K".parse().unwrap();
    // The guest is asked, because only it can give its credit up.
    assert!(matches!(rig.driver.iommu.switch(lower, Duration::ZERO), Outcome::TimedOut { .. }));
}

#[test]
fn a_refused_switch_lifts_no_quarantine() {
    let rig = Rig::new("single-use,on_fault=quarantine", PROFILES[0]);
    let fault = Fault { device: "nic".into(), address: 0, direction: Direction::Read };
    rig.driver.iommu.report_fault(fault);
    let steps = [wire::SWITCH_BEGIN, wire::SWITCH_COMMIT, wire::SWITCH_UNDO, wire::SWITCH_END];
    let outcome =
        switch(&rig, "bounce", LONG, |_| assert_eq!(steps.map(|it| step(&rig, it)), [0; 4]));
    assert!(matches!(outcome, Outcome::Refused { .. }) && !rig.host.state.lock().gate_open);
}
