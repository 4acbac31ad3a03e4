//! The life of socket pages and of recycled receive pages.

use ringfence_lab::host::{self, EDU, IGB, NIC_WITH_EDU};
use ringfence_lab::{
    Direction, Edu, Guest, Launch, MIB, Nic, PAGE, REPORTING, Reach, assert_becomes, wait_until,
    ways,
};

use super::{CLEAR, FIRST_WINDOW, PATIENT, SECRET, Sender};

const SINK: &str = "10.0.0.1:9";

fn socket_pages(device: &str) -> usize {
    Reach::of(device).entries.iter().filter(|it| it.address >= FIRST_WINDOW).count()
}

/// Gives nearly every free page of the guest another owner, and looks for that owner's bytes.
#[track_caller]
fn assert_reaches_no_free_page(guest: &Guest, device: &str) {
    // Like a socket's pages, those of ramfs cannot move, so they come from the same free lists.
    guest.sh("mkdir -p /owner; mount -t ramfs none /owner; echo 1 >/proc/sys/vm/compact_memory");
    guest.sh(&format!(
        "awk 'BEGIN {{ for (t = \"{SECRET}\"; length(t) < {MIB};) t = t t; printf t }}' >/tmp/own"
    ));
    let room = guest.number("awk '/MemFree/ { print int($2 / 1024) - 24 }' /proc/meminfo");
    guest.sh(&format!("for n in $(seq {room}); do cat /tmp/own; done >/owner/all"));
    let reached = Reach::of(device).with(SECRET);
    guest.sh("umount /owner");
    assert!(reached.is_empty(), "{reached:x?}");
}

#[test]
fn a_socket_page_is_read_only_and_out_of_reach_before_it_has_another_owner() {
    let [nic, edu] = NIC_WITH_EDU;
    let launch = Launch::new(PATIENT).set("--memory", "size=256M").device(nic).device(edu);
    let guest = launch.boot("ringfence virtio_net edu");
    let (link, edu) = (Nic::up(&guest, nic), Edu::of(&guest, edu));
    link.assert_carries_data();
    let sender = Sender::connect(&guest, "", SINK);
    let assert_sends_in_place = || {
        sender.send(CLEAR, 2);
        let copied = sender.copied_part(CLEAR, 2);
        // The buffers for its acknowledgements are copies.
        assert!(copied < 0.5, "{copied} of the stream was copied");
    };
    assert_sends_in_place();

    let reach = Reach::of(nic);
    let pages = Vec::from_iter(reach.entries.iter().filter(|it| it.address >= FIRST_WINDOW));
    assert!(pages.iter().all(|it| !it.is_writable));
    let is_sent = |word: &[u8]| CLEAR.repeat(2).as_bytes().windows(8).any(|it| it == word);
    let page = pages.iter().find(|it| is_sent(&reach.bytes_of(it)[..8])).unwrap();
    let word = edu.fetch(page.address);
    assert!(is_sent(&word.to_le_bytes()), "the device read {word:#x} in {page:x?}");
    edu.run("zero", &[page.address]);
    assert!(is_sent(&reach.bytes_of(page)[..8]), "the device has written a socket page");
    assert_reaches_no_free_page(&guest, nic);

    // The socket is open, and has one of them.
    assert_eq!(guest.switch_to("single-use"), 0);
    assert!(Reach::of(nic).with(CLEAR).is_empty());
    edu.fetch(edu.map_new_page().address);
    assert!(!is_sent(&edu.fetch(page.address).to_le_bytes()));
    sender.send(CLEAR, 1);
    assert_eq!(guest.switch_to("recycle,idle=1s"), 0);
    assert_sends_in_place();
    assert_becomes("the socket pages of an idle guest", 0, || socket_pages(nic));
    link.assert_carries_data();
    assert_eq!(["host/refused", "guest/failures"].map(|path| guest.status().count(path)), [0; 2]);
    guest.power_off();
}

/// Whether only the requests of a series of pings are copied.
fn receives_in_place(guest: &Guest) -> bool {
    let before = guest.status();
    guest.sh("ping -q -A -c 300 -s 1400 10.0.0.1");
    (300 * 1400..400 * 1400).contains(&guest.status().since(&before, "guest/bytes_copied"))
}

/// This receiver reads nothing until it has a MiB, so igb gets no page back in time.
fn fall_behind(guest: &Guest) {
    guest.sh("echo 4000000 >/proc/sys/net/core/rmem_max");
    guest.sh("socat -u -b 2000000 TCP:10.0.0.1:19,rcvbuf=4000000,rcvlowat=1000000,readbytes=20000000 /dev/null");
}

#[test]
fn receive_pages_are_in_place_until_they_stop_coming_back() {
    let launch = Launch::new(PATIENT).set("--memory", "size=256M").device(IGB).device(EDU);
    let guest = launch.boot("ringfence igb edu");
    let nic = Nic::up(&guest, IGB);
    assert!(receives_in_place(&guest));
    let before = guest.status();
    fall_behind(&guest);
    let after = guest.status();
    let (pages, exits) =
        (after.since(&before, "guest/maps/from_device"), after.since(&before, "guest/exits"));
    assert!(pages > 4000 && exits < pages / 4, "{exits} exits for {pages} new pages");
    nic.assert_carries_data();
    assert_reaches_no_free_page(&guest, IGB);

    let edu = Edu::with_copies(&guest, EDU);
    assert!(edu.writes_shared_info(), "its pages are not in place, so this proves nothing");
    assert_eq!(edu.reaches_next_owner(ways::SKIPS_SYNC, || {}), [false; 2]);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn under_persistent_the_same_search_finds_a_pages_next_owner() {
        let launch = Launch::new("persistent,idle=60min").set("--memory", "size=256M").device(IGB);
        let guest = launch.boot("ringfence igb");
        Nic::up(&guest, IGB).assert_carries_data();
        let search = std::panic::AssertUnwindSafe(|| assert_reaches_no_free_page(&guest, IGB));
        assert!(std::panic::catch_unwind(search).is_err());
    }

    #[test]
    fn a_ring_of_copies_goes_back_in_place_once_the_guest_keeps_up() {
        let guest = Launch::new(PATIENT).device(IGB).boot("ringfence igb");
        let nic = Nic::up(&guest, IGB);
        fall_behind(&guest);
        assert!(!receives_in_place(&guest));
        wait_until("the ring is in place again", || {
            guest.sh("timeout 5 socat -u -b 65536 TCP:10.0.0.1:19,rcvbuf=65536 /dev/null; true");
            receives_in_place(&guest)
        });
        nic.assert_carries_data();
        guest.power_off();
    }

    #[test]
    fn an_open_socket_outlasts_limits_the_balloon_a_sleep_and_the_frontend() {
        let launch = Launch::new(PATIENT).set("--balloon", REPORTING).vcpus(2).flag("--may-trap");
        let guest = launch.device(IGB).boot("ringfence igb");
        let nic = Nic::up(&guest, IGB);
        let sender = Sender::connect(&guest, "", SINK);
        let goes_on = || {
            nic.change("true");
            sender.assert_comes_to_send_in_place();
            nic.assert_carries_data();
        };
        goes_on();
        guest.resize(256);
        goes_on();
        guest.nap();
        goes_on();
        for other in ["bounce", "software", "direct-map"].into_iter().inspect(|_| guest.resize(512))
        {
            guest.switch_to(other);
            nic.change("true");
            sender.send(CLEAR, 1);
            assert!(other != "bounce" || socket_pages(IGB) == 0);
            guest.switch_to(PATIENT);
            goes_on();
        }
        guest.switch_to("recycle,max_pinned=6M");
        nic.assert_carries_data();
        sender.send(CLEAR, 8);
        assert!(host::pinned_kib() <= 6 << 10);

        guest.switch_to(PATIENT);
        goes_on();
        guest.unload_frontend();
        guest.sh("modprobe ringfence");
        Nic::up(&guest, IGB).assert_carries_data();
        sender.assert_comes_to_send_in_place();
        guest.power_off();
    }

    #[test]
    fn without_ftrace_it_copies_and_says_so() {
        let guest = Launch::new("recycle").device(IGB).boot("");
        guest.sh("echo 0 >/proc/sys/kernel/ftrace_enabled; modprobe -a ringfence igb");
        Nic::up(&guest, IGB).assert_carries_data();
        assert!(Sender::connect(&guest, "", SINK).copied_part(CLEAR, 2) > 1.0);
        let reason = || guest.status().text("reason").unwrap_or_default().to_owned();
        wait_until("status says so", || reason().contains("copies all that it sends"));
        guest.switch_to("bounce");
        assert_eq!(reason(), "");
        guest.power_off();
    }

    #[test]
    fn ten_thousand_connections_pin_no_more_than_the_cap() {
        const CAP_KIB: u64 = 4096;
        let launch =
            Launch::new(&format!("recycle,idle=1s,cap={}", CAP_KIB / 4)).set("--memory", "size=2G");
        let guest = super::super::secrets::with_far_end(launch);
        let before = host::pinned_kib();
        guest.sh("ulimit -n 20000; far guest-sockets sink 10.0.0.4:8 10000 20 &");
        guest.sh("sleep 1; : >/tmp/many; guest-sockets many 10.0.0.4:8 10000 20 >/tmp/many 2>&1 &");
        let mut most_pages = 0;
        while guest.sh("sleep 2; cat /tmp/many").is_empty() {
            most_pages = most_pages.max(socket_pages(IGB) as u64);
            assert!(host::pinned_kib() <= before + CAP_KIB);
        }
        assert_eq!(guest.sh("cat /tmp/many"), "open");
        assert!((1..=CAP_KIB / 8).contains(&most_pages), "{most_pages}");
        // They are idle now, and leave the pages to a connection that is not.
        assert_becomes("the socket pages of idle connections", 0, || socket_pages(IGB));
        guest.switch_to(&format!("{PATIENT},cap={}", CAP_KIB / 4));
        Sender::connect(&guest, "", SINK).assert_comes_to_send_in_place();
        guest.power_off();
    }

    #[test]
    fn syncs_rest_while_all_pages_are_in_place_and_wake_for_a_copy() {
        let guest = Launch::new("recycle,idle=1s").device(EDU).boot("ringfence edu");
        let edu = Edu::imitating(&guest, EDU, "virtio_net");
        let page = edu.map_as(edu.alloc(1), PAGE, Direction::FromDevice, ways::SKIPS_SYNC);
        let needs_sync = || edu.run("needs_sync", &[page.address]) == 1;
        for ways in [0, ways::IN_SOFTIRQ] {
            assert_becomes("the need for syncs", false, needs_sync);
            assert!(edu.receives(&page.part(0, 1536), true));
            let copy = edu.map_as(edu.alloc(1), 1536, Direction::FromDevice, ways);
            assert!(!edu.can_write(&copy), "it is no copy, so this proves nothing");
            for sweeps in [0, 3] {
                guest.sh(&format!("sleep {sweeps}"));
                assert!(edu.receives(&copy, false));
            }
            edu.unmap(&copy);
        }
        assert_becomes("the need for syncs", false, needs_sync);
        edu.unmap_as(&page, ways::SKIPS_SYNC);

        // This driver may sync what it sends.
        let edu = Edu::with_copies(&guest, EDU);
        guest.sh("sleep 3");
        assert_eq!(edu.run("needs_sync", &[page.address]), 1);
        guest.power_off();
    }
}
