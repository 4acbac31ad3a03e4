//! The frontend's table of drivers: against the manual, against real DMA, and as operators see it.

use ringfence_lab::Direction::*;
use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::ways::*;
use ringfence_lab::{Edu, Guest, Launch, Nic, PAGE, wait_until};
use ringfence_openapi::assert_is;
use serde_json::{Value, json};

const MANUAL: &str = include_str!("../../../docs/drivers.md");
const TABLE: &str = include_str!("../../../guest-driver/core/drivers.c");

/// A row's drivers, the kinds that are copied, and those in place.
fn manuals_rows() -> Vec<[Vec<&'static str>; 3]> {
    let table = MANUAL.lines().skip_while(|line| !line.starts_with("| driver | copied |"));
    let words = |cell: &'static str| cell.split([',', '`', ' ']).filter(|it| !it.is_empty());
    let rows = table.skip(2).take_while(|line| line.starts_with('|'));
    rows.map(|line| [1, 2, 3].map(|at| words(line.split('|').nth(at).unwrap()).collect())).collect()
}

fn copying(guest: &Guest, address: &str) -> Value {
    guest.status().device(address)["copying"].clone()
}

/// By whether the device sees a word that the CPU writes after the map, without a sync.
fn is_copied(edu: &Edu, kind: &str) -> bool {
    let (direction, ways) = match kind {
        "transmit" => (ToDevice, IN_SOFTIRQ),
        "receive-buffers" | "reads" => (FromDevice, 0),
        "receive-pages" => (FromDevice, SKIPS_SYNC),
        "xdp-pages" => (BothWays, SKIPS_SYNC),
        "writes" | "kernel-writes" => (ToDevice, 0),
        _ => (BothWays, AS_LIST),
    };
    let phys = if kind == "writes" { edu.run("pin", &[]) } else { edu.alloc(1) };
    let buffer = edu.map_as(phys, PAGE, direction, ways);
    let is_in_place = match direction {
        FromDevice => edu.can_write(&buffer),
        _ => {
            edu.run("poke", &[phys, phys]);
            edu.fetch(buffer.address) == phys
        }
    };
    edu.unmap_as(&buffer, ways);
    !is_in_place
}

fn assert_row_holds(guest: &Guest, driver: &str, copied: &[&str], in_place: &[&str]) {
    let (edu, in_place) = (Edu::imitating(guest, EDU, driver), [in_place, &["other"]].concat());
    let shown = copying(guest, EDU);
    assert_eq!(
        [&shown["copied"], &shown["in_place"]],
        [&json!(copied), &json!(in_place)],
        "{driver}"
    );
    for kind in copied.iter().chain(&in_place) {
        assert_eq!(is_copied(&edu, kind), copied.contains(kind), "{driver}: {kind}");
    }
}

#[test]
fn the_manual_has_every_driver() {
    let rows = &TABLE[TABLE.find("drivers[] = {").unwrap()..TABLE.find("unknown =").unwrap()];
    let mut names = Vec::from_iter(rows.split("(\"").skip(1).filter_map(|it| it.split('"').next()));
    let mut listed = Vec::from_iter(manuals_rows().into_iter().flat_map(|[names, ..]| names));
    [&mut names, &mut listed].into_iter().for_each(|names| names.sort());
    assert_eq!(names, listed);
}

#[test]
fn an_operator_sees_what_is_copied_and_why_and_is_told_of_the_key() {
    let guest = Launch::by_default().device(IGB).device(EDU).boot("ringfence igb edu");
    let name = &guest.name;
    let mut rows = manuals_rows().into_iter();
    let [_, copied, in_place] = rows.rfind(|[names, ..]| names == &["nvme"]).unwrap();
    assert_row_holds(&guest, "nvme", &copied, &in_place);
    assert_row_holds(&guest, "edu", &[], &[]);
    assert_eq!(copying(&guest, IGB)["copied"], json!(["transmit", "receive-pages"]));
    assert_is(&guest.status().0, "Status");

    let unknown = "because   the driver is not in the table";
    let text = guest.operate("status").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.contains("driver igb copied packets to send, receive pages in place any other"));
    assert!(text.contains("driver edu copied nothing in place every buffer, as under"), "{text}");
    let text = guest.operate("policy explain");
    assert!(text.contains(&format!("Under bounce, for {EDU} (edu)")) && text.contains(unknown));
    let policies = host::ringfence(&format!("policy explain {name}")).1;
    policies.as_array().unwrap().iter().for_each(|it| assert_is(it, "Usability"));

    let _exporter = host::change(
        "ringfence exporter --listen 127.0.0.1:9754 >/dev/null 2>&1 </dev/null &",
        "pkill -f '^ringfence exporter'",
    );
    let mut metrics = String::new();
    wait_until("the exporter has the tenant", || {
        metrics = host::sh("curl -s 127.0.0.1:9754/metrics || true");
        metrics.contains("ringfence_buffers_copied{")
    });
    let [igb, edu] = [(IGB, "igb"), (EDU, "edu")].map(|(address, driver)| {
        format!(r#"{{tenant="{name}",device="{address}",driver="{driver}""#)
    });
    for series in [
        format!(r#"ringfence_buffers_copied{igb},kind="receive-pages"}} 1"#),
        format!(r#"ringfence_buffers_copied{edu},kind="other"}} 0"#),
        format!(r#"ringfence_in_place_info{edu},reason="the driver is not in the table"#),
        format!("ringfence_in_place_maps_total{igb}}} 0"),
    ] {
        assert!(metrics.contains(&series), "{series}\n{metrics}");
    }

    let edu = Edu::of(&guest, EDU);
    let turn = [edu.line("hold", &[edu.alloc(128), 128]), edu.line("release", &[])].join("; ");
    guest.sh(&format!("(until [ -e /tmp/enough ]; do {turn}; done >/dev/null; rm /tmp/enough) &"));
    let mut advice = Value::Null;
    wait_until("it has mapped enough to judge by", || {
        advice = host::ringfence(&format!("policy advise {name} --for 2s")).1;
        advice["ranking"].is_array()
    });
    guest.sh("touch /tmp/enough; while [ -e /tmp/enough ]; do sleep 0.1; done");
    let causes = advice["causes"].to_string();
    assert!(
        causes.contains(&format!("{EDU} (edu) pays exits")) && !causes.contains(IGB),
        "{causes}"
    );
    assert!(
        causes.contains("copy=all") && advice["ranking"].to_string().contains("bounce,copy=all")
    );
    assert!(advice["advised"].is_null(), "only an operator can vouch for a driver: {advice:#}");

    // A buffer from before the switch is not copied, and status says so.
    let earlier = edu.map_new_page();
    guest.switch_to("bounce,copy=all");
    assert_eq!(guest.status().device(EDU)["kept_in_place"], 1);
    assert_eq!(copying(&guest, EDU)["copied"], json!(["other"]));
    assert!(edu.can_write(&earlier) && is_copied(&edu, "other"));
    guest.switch_to("single-use");
    assert!(copying(&guest, EDU).is_null() && guest.status().device(EDU)["driver"] == "edu");
    guest.switch_to("bounce");
    assert_eq!(guest.status().count("kept_in_place"), 0, "it would be in place anyway");
    guest.nap();
    assert_eq!(guest.status().device(IGB)["driver"], "igb");
    Nic::up(&guest, IGB).assert_carries_data();
    guest.sh("rmmod igb");
    assert!(guest.status().device(IGB)["driver"].is_null());
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn each_driver_gets_the_manuals_row_by_status_and_by_real_dma() {
        let guest = Launch::by_default().device(EDU).boot("ringfence edu");
        for [drivers, copied, in_place] in manuals_rows() {
            drivers.iter().for_each(|driver| assert_row_holds(&guest, driver, &copied, &in_place));
        }
        guest.power_off();
    }
}
