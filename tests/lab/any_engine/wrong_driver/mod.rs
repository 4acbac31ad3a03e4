//! A driver that is wrong on purpose, on both NICs. `direct-map` is the control.

use ringfence_lab::host::{E1000E, IGB};
use ringfence_lab::{Edu, Guest, Launch, Nic};

mod mistakes;
mod rings;

use mistakes::{MISTAKES, Mistake};
use rings::{RESET, RX, Rings, TX};

fn boot(policy: &str, address: &str) -> Guest {
    Launch::new(policy).cmdline("iomem=relaxed").device(address).boot("ringfence edu")
}

fn for_each_mistake(guest: &Guest, address: &str, check: impl Fn(&Mistake, &mut Rings)) {
    let mut rings = Rings::new(Edu::in_place_of_its_driver(guest, address), address == IGB);
    for mistake in MISTAKES.iter().filter(|mistake| address == IGB || !mistake.igb_only) {
        rings.restart();
        check(mistake, &mut rings);
    }
    rings.write(0, RESET);
}

fn each_mistake_reaches_memory(address: &str) {
    let guest = boot("direct-map", address);
    for_each_mistake(&guest, address, |mistake, rings| {
        assert!((mistake.make)(rings), "{}", mistake.name)
    });
    guest.power_off();
}

#[test]
fn without_validation_each_mistake_reaches_memory() {
    each_mistake_reaches_memory(IGB);
}

/// The real driver is the victim here: a doorbell that is not its own stops its transmit queue.
fn the_real_driver_recovers(guest: &Guest) {
    guest.sh("modprobe igb");
    // The wrong driver leaves its mappings behind.
    guest.excusing_dma_misuse(|| guest.bind(IGB, "igb"));
    let (nic, before) = (Nic::up(guest, IGB), guest.status());
    let bar = format!("$(head -c 18 {}/resource)", guest.sysfs(IGB));
    for (register, value) in [(0x10000, 1), (RX, 0), (TX + rings::TAIL, 4000)] {
        guest.sh(&format!("devmem $(({bar} + {register})) 32 {value}"));
    }
    let after = guest.status();
    let queues: Vec<_> = after.rejections_since(&before).iter().map(|it| it.0).collect();
    assert_eq!(queues, [None, Some("rx0"), Some("tx0")]);
    guest.sh("timeout 50 sh -c 'until ping -c 1 -W 1 10.0.0.1 >/dev/null; do :; done'");
    guest.sh("dmesg | grep 'the host stopped a queue'");
    nic.assert_carries_data();
}

fn each_mistake_is_stopped(address: &str) -> Guest {
    let guest = boot("software", address);
    for_each_mistake(&guest, address, |mistake, rings| {
        let (name, before) = (mistake.name, guest.status());
        assert!(!(mistake.make)(rings), "{name}");
        let after = guest.status();
        let first = after.rejections_since(&before).first().map(|it| (it.0, it.2));
        assert_eq!(first, mistake.rejection, "{name}");
        if let Some((queue, "not-granted" | "past-grant" | "replay" | "revoked")) = first {
            assert_eq!(after.device(address)["stopped_queues"][0].as_str(), queue);
        }
    });
    assert_eq!(guest.status().device(address)["stopped_queues"], serde_json::json!([]));
    guest
}

#[test]
fn software_stops_and_reports_each_mistake() {
    let guest = each_mistake_is_stopped(IGB);
    let logged = "rejected 0x4000000 on 0000:00:03.0, queue rx0: nothing is granted there";
    assert!(guest.process.errors().contains(logged), "{}", guest.process.errors());
    the_real_driver_recovers(&guest);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn the_same_mistakes_on_e1000e() {
        each_mistake_reaches_memory(E1000E);
        each_mistake_is_stopped(E1000E).power_off();
    }
}
