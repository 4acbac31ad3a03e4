//! Each story is told again with each call to the host failing in turn, once and for good.
//! The rig checks the state after every step, and that the tenant recovers and leaks nothing.

use ringfence_backend::iommu::{Outcome, wire};
use ringfence_rig::driver::PAGE;
use ringfence_rig::rings::WHOLE_PAGE;
use ringfence_rig::tenant::Step::{self, *};
use ringfence_rig::tenant::{DEVICES, Op, POLICIES, Tenant, phys};

fn policy(name: &str) -> u8 {
    POLICIES.iter().position(|policy| policy.starts_with(name)).unwrap() as u8
}

fn op(kind: u8, address: u8, pages: u8, phys: u16) -> Op {
    Op { kind, access: 3, address, pages, phys }
}

fn batch(ops: &[Op]) -> Step {
    Batch { domain: false, ops: ops.into() }
}

fn attach(device: u8) -> Step {
    Attach { domain: false, device, bypass: false }
}

fn boot() -> Vec<Step> {
    vec![
        Plug { device: 0 },
        Start { extension: true },
        Hello { policies: !0, can_switch: true },
        attach(0),
    ]
}

/// The second spans both regions of RAM.
fn maps() -> Step {
    batch(&[op(wire::OP_MAP, 1, 1, 0), op(wire::OP_MAP, 4, 2, 223), op(wire::OP_MAP, 9, 1, 5)])
}

fn switch_to(name: &str) -> Vec<Step> {
    let steps = [wire::SWITCH_BEGIN, wire::SWITCH_COMMIT, wire::SWITCH_END];
    let steps = steps.map(|step| Switch { step: step as u8, value: 0 });
    [&[Offer { policy: policy(name) }], &steps[..]].concat()
}

/// Returns how many failures it has tried. Without one, nothing in the story is refused.
fn fail_each_call(first_policy: &str, story: &[Step]) -> usize {
    let tell = |failure: Option<Step>| {
        let mut tenant = Tenant::new(policy(first_policy));
        let outcomes: Vec<_> =
            failure.iter().chain(story).filter_map(|it| tenant.take(it)).collect();
        let host = tenant.driver.iommu.status().host;
        let is_smooth = host.refused + host.rejected == 0
            && outcomes.iter().all(|it| matches!(it, Outcome::Done { .. }));
        assert!(is_smooth || failure.is_some(), "{outcomes:?} {host:?}");
        let has_failed = tenant
            .devices
            .iter()
            .all(|it| it.host.state.lock().fail_call.or(*it.nic.fail_connect.lock()).is_none());
        tenant.assert_recovers();
        has_failed
    };
    tell(None);
    let of_device = |device| {
        let call = |successes, for_good| tell(Some(FailCall { device, successes, for_good }));
        let calls = (0..).take_while(|successes| call(*successes, false)).count();
        (0..calls as u8).for_each(|successes| _ = call(successes, true));
        calls
            + (0..)
                .take_while(|&successes| tell(Some(FailInterrupts { device, successes })))
                .count()
    };
    (0..DEVICES as u8).map(of_device).sum()
}

#[test]
fn launch_and_reboot() {
    let story = [
        Plug { device: 0 },
        Plug { device: 2 },
        SetRam { is_whole: false },
        SetRam { is_whole: true },
        Reboot,
    ];
    assert!(fail_each_call("direct-map", &story) >= 12);
}

#[test]
fn attach_map_and_flush() {
    let flush = batch(&[op(wire::OP_UNMAP, 1, 1, 0), op(wire::OP_UNMAP, 9, 1, 0)]);
    let elsewhere = Attach { domain: true, device: 0, bypass: false };
    let rest = [
        Plug { device: 1 },
        maps(),
        attach(1),
        flush,
        elsewhere,
        attach(0),
        Detach { domain: false, device: 1 },
    ];
    assert!(fail_each_call("single-use", &[boot(), rest.into()].concat()) >= 16);
}

#[test]
fn maps_that_wait_for_a_doorbell() {
    let ring = || Register { device: 0, offset: 0x3818, value: 1 };
    let queued = |address| QueueMap { queue: 0, op: op(wire::OP_MAP, address, 1, 7) };
    let rest = [
        batch(&[op(wire::OP_MAP_QUEUE, 0, 1, 0)]),
        queued(1),
        queued(2),
        ring(),
        ring(),
        batch(&[op(wire::OP_UNMAP, 0, 9, 0)]),
    ];
    assert!(fail_each_call("single-use", &[boot(), rest.into()].concat()) >= 3);
}

#[test]
fn descriptors() {
    let granted = WHOLE_PAGE | wire::GRANT_F_READ | wire::GRANT_F_WRITE;
    let words = [
        (0, 2, granted),
        (0, 3, phys(1)),
        (0, 4, granted),
        (0, 5, phys(2)),
        (1, 0, 2 * PAGE),
        (1, 1, 64),
    ];
    let registers = [(0x3800, PAGE as u32), (0x3808, 128), (0x3818, 1)];
    let story = [
        boot(),
        vec![batch(&[op(wire::OP_GRANT_TABLE, 0, 1, 0)])],
        words.map(|(page, word, value)| Write { page, word, value }).into(),
        registers.map(|(offset, value)| Register { device: 0, offset, value }).into(),
        vec![batch(&[op(wire::OP_REVOKE, 2, 1, 0)])],
    ];
    assert!(fail_each_call("software", &story.concat()) >= 4);
}

#[test]
fn switch() {
    let fill_and_empty =
        vec![batch(&[op(wire::OP_MAP_RAM, 0, 0, 0)]), Detach { domain: false, device: 0 }];
    let story = [
        boot(),
        vec![Plug { device: 1 }],
        switch_to("software"),
        switch_to("direct-map"),
        fill_and_empty,
        switch_to("bounce"),
    ];
    assert!(fail_each_call("persistent", &story.concat()) >= 7);
    let without_a_driver = [Plug { device: 0 }, Offer { policy: policy("direct-map") }];
    assert!(fail_each_call("software", &without_a_driver) >= 4);
}

#[test]
fn hot_add_and_removal() {
    let rest = [
        maps(),
        Plug { device: 2 },
        attach(2),
        attach(3),
        Unplug { device: 2 },
        Unplug { device: 3 },
        Unplug { device: 0 },
    ];
    assert!(fail_each_call("direct-map", &[boot(), rest.into()].concat()) >= 16);
}
