//! From each policy to another, under traffic. Real DMA shows what holds afterwards.

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{Buffer, Direction, Edu, Guest, Launch, MIB, Nic};
use ringfence_openapi::assert_is;
use ringfence_policies::{POLICIES, Policy, Way};

use crate::any_engine::fault_matrix::{SIZE, cell, inside_the_guest, manuals_cells, patient};

/// A walk that takes each ordered pair of `count` things once, from the first and back to it.
fn every_pair(count: usize) -> Vec<usize> {
    let mut walk = Vec::new();
    for low in 0..count {
        (low + 2..count).for_each(|high| walk.extend([high, low]));
        walk.extend((low + 1 < count).then_some(low + 1));
    }
    walk.extend((0..count - 1).rev());
    let mut pairs: Vec<_> = [0].iter().chain(&walk).zip(&walk).collect();
    pairs.sort();
    pairs.dedup();
    assert_eq!([pairs.len(), walk.len()], [count * (count - 1); 2]);
    walk
}

/// The fault matrix cannot tell `single-use` from `shared`.
fn shares_addresses(edu: &Edu) -> bool {
    let phys = edu.alloc(1);
    let [first, second] = [(); 2].map(|()| edu.map(phys, 64, Direction::ToDevice));
    [&first, &second].into_iter().for_each(|buffer| edu.unmap(buffer));
    first.address == second.address
}

fn each_once() -> Vec<usize> {
    (1..POLICIES.len()).chain([0]).collect()
}

mod long {
    use super::*;

    #[test]
    fn every_policy_follows_every_other_under_traffic() {
        switch_under_traffic(&every_pair(POLICIES.len()), false);
    }

    #[test]
    fn the_released_frontend_runs_every_policy_and_switch() {
        let released = POLICIES.iter().position(|it| it.name == "recycle").unwrap();
        switch_under_traffic(&every_pair(released), true);
    }
}

#[test]
pub fn each_policy_follows_another_under_traffic() {
    switch_under_traffic(&each_once(), false);
}

/// The buffer was mapped before the switch to this policy, and is unmapped here.
fn assert_is_protected_or_listed(guest: &Guest, edu: &Edu, buffer: Buffer, policy: &str, way: Way) {
    let kept = guest.status().device(EDU)["kept_in_place"].as_u64().unwrap();
    assert_eq!(kept, u64::from(way == Way::Drain), "{policy}");
    let mut has_overrun = false;
    let has_landed = edu.changes(buffer.phys, || {
        has_overrun = edu.changes(buffer.phys + SIZE, || {
            edu.run("zero", &[buffer.address + SIZE - 7]);
            edu.run("zero", &[buffer.address]);
            edu.unmap(&buffer);
        });
    });
    assert!(has_landed, "the transfer that the driver meant must land, under {policy}");
    let row = manuals_cells(policy);
    assert!(!has_overrun || row[3] == cell(true) || kept == 1, "{policy}");
    assert!(!edu.can_write(&buffer) || row[2] == cell(true), "{policy}");
}

/// From the first policy to each of these in turn.
fn switch_under_traffic(walk: &[usize], is_released: bool) {
    let launch = Launch::new(POLICIES[0].name).flag("--may-trap").device(IGB).device(EDU);
    let image = if is_released { "/lab/released.cpio" } else { "/lab/guest.cpio" };
    // IPv6 sends whenever a link comes up, which would hide a packet that a switch left queued.
    let guest =
        launch.set("--initramfs", image).cmdline("ipv6.disable=1").boot("ringfence igb edu");
    let (edu, nic) = (Edu::with_copies(&guest, EDU), Nic::up(&guest, IGB));
    guest.sh("ip route add 192.0.2.0/24 via 10.0.0.1");
    let network = || guest.sh("ip -4 addr show | grep inet; ip route");
    let (before, conversation) = (network(), nic.start_conversation());

    let mut from = Policy::new(POLICIES[0]);
    for to in walk.iter().map(|index| Policy::new(POLICIES[*index])) {
        let (policy, way) = (to.name(), from.way_to(&to));
        // The last switch's buffer has to leave the frontend's report first.
        ringfence_lab::assert_becomes("the forecast", format!("{way:?}").to_lowercase(), || {
            guest.forecast(policy)
        });
        let can_hold = from.must_go_for(&to).is_empty();
        let earlier = can_hold.then(|| edu.map(edu.alloc(1), SIZE, Direction::FromDevice));
        let (heard, links) = (conversation.heard(), nic.link_changes());
        let pause = guest.switch_to(&patient(policy));
        assert_eq!(pause == 0, nic.link_changes() == links, "{policy}");
        // A drain restarts igb only if its receive pages are in the store that has to go.
        assert!(way == Way::Drain || (pause == 0) == (way == Way::Live), "{policy}");
        assert_eq!(guest.status().count("reachable_bytes") > 64 * MIB, to.maps_all_ram());
        assert_eq!(host::pinned_kib() > 64 << 10, to.maps_all_ram());
        if let Some(buffer) = earlier {
            assert_is_protected_or_listed(&guest, &edu, buffer, policy, way);
        }
        assert_eq!(inside_the_guest(&edu, false), manuals_cells(policy)[..7], "{policy}");
        let shares = !["single-use", "software", "bounce", "recycle"].contains(&policy);
        assert_eq!(shares_addresses(&edu), shares);
        conversation.assert_goes_past(heard);
        from = to;
    }
    conversation.assert_ends_whole();
    assert_eq!(network(), before);
    let status = guest.status();
    assert_is(&status.0, "Status");
    assert_eq!(
        ["host/refused", "guest/failures", "host/switches"].map(|path| status.count(path)),
        [0, 0, walk.len() as u64]
    );
    guest.power_off();
}
