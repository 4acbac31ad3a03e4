//! Changing a running tenant's policy.

use ringfence_lab::host::{self, E1000E, EDU, IGB, WIDE};
use ringfence_lab::{Direction, Edu, Guest, Launch, MIB, Nic, PAGE, wait_until};
use ringfence_openapi::assert_is;
use ringfence_policies::POLICIES;

use super::fault_matrix::{inside_the_guest, manuals_cells, patient};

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

mod long {
    #[test]
    fn every_policy_follows_every_other_under_traffic() {
        super::switch_under_traffic(&super::every_pair(super::POLICIES.len()));
    }
}

#[test]
fn each_policy_follows_another_under_traffic() {
    switch_under_traffic(&Vec::from_iter((1..POLICIES.len()).chain([0])));
}

/// From the first policy to each of these in turn.
fn switch_under_traffic(walk: &[usize]) {
    let launch = Launch::new(POLICIES[0].name).flag("--may-trap").device(IGB).device(EDU);
    // IPv6 sends whenever a link comes up, which would hide a packet that a switch left queued.
    let guest = launch.cmdline("ipv6.disable=1").boot("ringfence igb edu");
    let (edu, nic) = (Edu::of(&guest, EDU), Nic::up(&guest, IGB));
    guest.sh("ip route add 192.0.2.0/24 via 10.0.0.1");
    let network = || guest.sh("ip -4 addr show | grep inet; ip route");
    let (before, conversation) = (network(), nic.start_conversation());

    for policy in walk.iter().map(|index| POLICIES[*index].name) {
        let heard = conversation.heard();
        assert!(
            guest.switch_to(&patient(policy)) > 0,
            "the NIC cannot have restarted without a pause"
        );
        let status = guest.status();
        assert_eq!(status.count("reachable_bytes") > 64 * MIB, policy == "direct-map");
        assert_eq!(host::pinned_kib() > 64 << 10, policy == "direct-map");
        assert_eq!(inside_the_guest(&edu, false), manuals_cells(policy)[..5], "{policy}");
        assert_eq!(
            shares_addresses(&edu),
            ["direct-map", "shared", "persistent"].contains(&policy)
        );
        conversation.assert_goes_past(heard);
    }
    conversation.assert_ends_whole();
    assert_eq!(network(), before);
    let status = guest.status();
    assert_is(&status.0, "Status");
    assert_eq!(
        ["host/refused", "host/switches"].map(|path| status.count(path)),
        [0, walk.len() as u64]
    );
    guest.power_off();
}

#[track_caller]
fn assert_stays(guest: &Guest, arguments: &str, code: i32, reason: &str) {
    let before = guest.status();
    let (ended, reports) = host::ringfence(&format!("policy set {} {arguments}", guest.name));
    assert!(
        ended == code && reports[0]["reason"].as_str().unwrap().contains(reason),
        "{ended} {reports}"
    );
    let after = guest.status();
    assert_eq!(
        [after.text("requested_policy"), after.text("policy_in_force")],
        [before.text("policy_in_force"); 2]
    );
    assert!(after.0["switching"].is_null());
}

#[test]
fn a_switch_that_cannot_be_made_leaves_the_old_policy_and_one_that_is_made_outlasts_a_reboot() {
    let launch = Launch::new("persistent").device(E1000E).device(EDU);
    let limited = ["prlimit", "--memlock=2147483648", "setpriv", "--bounding-set=-ipc_lock"];
    let guest = Guest::new(launch.name(), launch.spawn_under(&limited));
    guest.log_in("ringfence e1000e edu");
    let (edu, nic) = (Edu::of(&guest, EDU), Nic::up(&guest, E1000E));
    let link_changes =
        || guest.number(&format!("cat /sys/class/net/{}/carrier_changes", nic.interface));

    let (before, held) = (link_changes(), edu.map_new_page());
    assert_stays(&guest, "direct-map,max_pinned=64M", 3, "max_pinned is 64M");
    assert_stays(&guest, "bounce", 3, &format!("the driver of {EDU} holds"));
    if guest.status().text("engine") == Some("cloud-hypervisor") {
        assert_stays(&guest, "software", 3, "--may-trap");
    }
    assert!(edu.can_write(&held) && link_changes() == before);
    edu.unmap(&held);

    // The host's kernel refuses only after the commit, so the guest has to go back.
    let (coherent, phys) = (edu.run("coherent", &[]), edu.run("coherent_phys", &[]));
    host::sh(&format!("prlimit --pid {} --memlock={}:", guest.process.id(), 64 * MIB));
    assert_stays(&guest, "direct-map", 3, "could not start direct-map: the host refused a map");
    assert!(edu.write_lands(coherent, phys), "coherent memory outlasts a switch");

    // The first leaves no room for the NIC's rings, and the second none for its buffers.
    // e1000e then unmaps the map that failed.
    guest.excusing_dma_misuse(|| {
        for policy in ["shared,max_pinned=4K", "shared,max_pinned=256K"] {
            assert_stays(&guest, policy, 3, "raise max_pinned");
        }
    });

    edu.run("hold_rtnl", &[1]);
    assert_stays(&guest, "bounce --timeout 1s", 4, "persistent stays in force");
    edu.run("hold_rtnl", &[0]);
    nic.change("true");
    nic.assert_carries_data();

    guest.switch_to("single-use");
    guest.assert_no_kernel_warning();
    guest.process.send("reboot -f");
    guest.log_in("ringfence edu");
    assert_eq!(guest.status().text("policy_in_force"), Some("single-use"));
    let edu = Edu::of(&guest, EDU);
    assert!(!edu.can_write(&edu.receive(edu.alloc(1), PAGE, Direction::FromDevice, 0)));
    guest.power_off();
}

#[test]
fn explain_names_the_device_or_the_guest_that_is_in_the_way() {
    let launch = Launch::new("direct-map").set("--memory", "size=256M").device(WIDE);
    let _tenant = launch.spawn();
    let explain = || host::ringfence(&format!("policy explain {}", launch.name()));
    wait_until("it answers", || explain().0 == 0);
    let policies = explain().1;
    assert_eq!(policies[0]["usable"], true);
    assert!(policies[3]["reason"].as_str().unwrap().contains("has no frontend"), "{policies}");
    assert!(policies[4]["reason"].as_str().unwrap().contains(&format!("profile of {WIDE}")));
}
