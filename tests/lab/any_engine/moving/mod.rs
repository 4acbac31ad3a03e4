//! `ringfence migrate` and `ringfence upgrade`, on one host. `twin_host` has the other NICs, and `pair_host` ssh.

use ringfence_lab::host::{self, IGB, IGB_VF};
use ringfence_lab::{Conversation, Guest, Installation, Launch, Nic};

mod long;

const DISK: &str = "/tmp/moving.img";
const MAC: &str = "02:00:00:00:00:42";

pub fn prepare_host() -> impl Sized {
    (
        host::give_igb_to_the_host(),
        host::change(&format!("truncate -s 4M {DISK}"), &format!("rm {DISK}")),
    )
}

pub fn with_a_vf_and_a_disk() -> Launch {
    let launch = Launch::by_default().set("--memory", "size=256M");
    launch.with("--device", &format!("pf={IGB},mac={MAC}")).with("--disk", &format!("path={DISK}"))
}

/// The guest talks to the peer, and writes and reads its disk without a pause.
pub fn boot_busy(launch: &Launch, wrapper: &[&str]) -> Guest {
    let guest = launch.boot_under(wrapper, "ringfence igbvf virtio_blk");
    Nic::up(&guest, IGB_VF).start_conversation();
    let round = "head -c 32768 /dev/urandom >/tmp/block; dd if=/tmp/block of=/dev/vda bs=32K oflag=direct && dd if=/dev/vda bs=32K count=1 iflag=direct | cmp - /tmp/block";
    guest.sh(&format!("({{ while {round}; do echo >>/tmp/rounds; sleep 0.3; done; touch /tmp/disk-failed; }} >/dev/null 2>&1 &)"));
    guest
}

#[track_caller]
pub fn assert_is_heard(guest: &Guest) {
    let conversation = Conversation(guest);
    conversation.assert_goes_past(conversation.heard());
}

#[track_caller]
pub fn assert_is_busy(guest: &Guest) {
    assert_is_heard(guest);
    guest.sh("rm -f /tmp/rounds; until [ -e /tmp/rounds -o -e /tmp/disk-failed ]; do sleep 0.1; done; [ ! -e /tmp/disk-failed ]");
    host::sh(&format!("! flock -n {DISK} true"));
}

#[track_caller]
pub fn assert_is_not_upgraded(guest: &Guest, cause: &str) {
    let before = guest.status().count("pid");
    let (code, reports) = host::ringfence(&format!("upgrade {}", guest.name));
    assert!(code == 3 && reports.to_string().contains(cause), "{reports}");
    assert_eq!(guest.status().count("pid"), before);
}

#[test]
fn a_guest_moves_to_another_vf_and_then_to_a_newer_ringfence() {
    let (_host, installed) = (prepare_host(), Installation::make());
    let guest = boot_busy(&with_a_vf_and_a_disk(), &[]);
    let (guest, report) =
        guest.migrate(Launch::only_a_name().await_guest_under(Installation::WRAPPER));
    assert!(
        report["outage_ms"].as_u64() >= report["pause_ms"].as_u64() && report["copied_bytes"] != 0,
        "{report}"
    );
    assert_is_busy(&guest);
    assert!(!host::is_bus_master(IGB_VF));
    assert_eq!(host::sh(&format!("ip link | grep -c {MAC}")), "1");

    let before = guest.status().count("pid");
    installed.renew("ringfence");
    let report = guest.upgrade();
    assert!(report["copied_bytes"] == 0 && guest.status().count("pid") != before, "{report}");
    assert_is_busy(&guest);
    assert_eq!(guest.status().text("policy_in_force"), Some("bounce"));
    Conversation(&guest).assert_ends_whole();
    guest.power_off();
}
