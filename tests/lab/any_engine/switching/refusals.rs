//! Switches that are refused or time out, and what the tenant's file then says.

use std::fs;
use std::process::Command;

use ringfence_lab::host::{self, E1000E, EDU, WIDE};
use ringfence_lab::{Direction, Edu, Guest, Launch, MIB, Nic, PAGE, Process, wait_until};
use rustix::process::Signal;

#[track_caller]
pub fn assert_stays(guest: &Guest, arguments: &str, code: i32, reason: &str) {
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
    let launch = Launch::new("persistent,granule=2M").device(E1000E).device(EDU);
    let limited = ["prlimit", "--memlock=2147483648", "setpriv", "--bounding-set=-ipc_lock"];
    let guest = Guest::new(launch.name(), launch.spawn_under(&limited));
    guest.log_in("ringfence e1000e edu");
    let (edu, nic) = (Edu::of(&guest, EDU), Nic::up(&guest, E1000E));

    let (before, held) = (nic.link_changes(), edu.map_new_page());
    assert_stays(&guest, "direct-map,max_pinned=64M", 3, "max_pinned is 64M");
    assert_stays(&guest, "bounce", 3, &format!("the driver of {EDU} holds"));
    if guest.status().text("engine") == Some("cloud-hypervisor") {
        assert_stays(&guest, "software", 3, "--may-trap");
    }
    assert!(edu.can_write(&held) && nic.link_changes() == before);
    edu.unmap(&held);
    guest.switch_to("persistent");

    // The host's kernel refuses only after the commit, so the guest has to go back.
    let (coherent, phys) = (edu.run("coherent", &[]), edu.run("coherent_phys", &[]));
    host::sh(&format!("prlimit --pid {} --memlock={}:", guest.process.id(), 64 * MIB));
    assert_stays(&guest, "direct-map", 3, "could not start direct-map: the host refused a map");
    assert!(edu.write_lands(coherent, phys), "coherent memory outlasts a switch");

    // The first leaves no room for the NIC's rings, and the second none for its buffers.
    let before = nic.link_changes();
    for policy in ["shared,max_pinned=4K", "shared,max_pinned=256K"] {
        assert_stays(&guest, policy, 3, "raise max_pinned");
    }
    assert_eq!(nic.link_changes(), before);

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

#[test]
fn the_file_has_the_policy_that_the_tenant_ends_up_with() {
    let (file, old) = ("/tmp/saved.toml", "version = 1\npolicy = 'persistent'\n");
    fs::write(file, old).unwrap();
    let guest = Launch::by_default().set("--config", file).device(EDU).boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    edu.run("hold_rtnl", &[1]);
    assert_stays(&guest, "bounce --save --timeout 1s", 4, "persistent stays in force");
    assert_eq!(fs::read_to_string(file).unwrap(), old);
    edu.run("hold_rtnl", &[0]);

    edu.run("hold_rtnl", &[1]);
    let words = ["policy", "set", &guest.name, "bounce", "--save", "--timeout", "150s"];
    let mut command = Process::spawn(Command::new("ringfence").args(words));
    wait_until("it has begun", || guest.status().0["switching"].is_object());
    command.signal(Signal::KILL);
    command.wait();
    edu.run("hold_rtnl", &[0]);
    wait_until("it has ended", || guest.status().text("policy_in_force") == Some("bounce"));
    assert_eq!(fs::read_to_string(file).unwrap(), old.replace("'persistent'", "\"bounce\""));
    guest.power_off();
}
