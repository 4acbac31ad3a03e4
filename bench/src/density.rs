//! Tenants with a VF each, whose RAM adds up to three times the host's, beside plain passthrough.

use std::path::Path;
use std::time::Instant;

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Guest, Launch, MIB, Nic, REPORTING, wait_until};

use crate::chart::sheet;

const HOST_MIB: u64 = 5120;
const TENANTS: u64 = 6;
const TENANT_MIB: u64 = 3 * HOST_MIB / TENANTS;
/// What each tenant uses once, and frees. Together that too is more than the host has.
const BURST_MIB: u64 = 1024;

/// In MiB, of the tenants that run so far.
#[derive(Clone, Copy)]
struct Point {
    promised: u64,
    resident: u64,
}

/// The host's address of the igb's VF with this number.
fn virtual_function(number: u64) -> String {
    host::sh(&format!("basename $(readlink {}/virtfn{number})", host::sysfs(IGB)))
}

fn launch(policy: &str, device: &str) -> Launch {
    Launch::new(policy).set("--memory", &format!("size={TENANT_MIB}M")).device(device)
}

fn nic_of(guest: &Guest, number: u64) -> Nic<'_> {
    Nic::named(guest, "eth0".into(), &format!("10.0.0.{}", 20 + number))
}

fn add_point(points: &mut Vec<Point>, guests: &[Guest]) {
    let resident = guests.iter().map(Guest::resident_mib).sum();
    let promised = guests.len() as u64 * TENANT_MIB;
    println!("| {} | {promised} | {resident} |", guests.len());
    points.push(Point { promised, resident });
}

fn passthrough() -> Vec<Point> {
    let (mut guests, mut points) = (Vec::new(), Vec::new());
    for number in 0..TENANTS {
        let launch = launch("direct-map", &format!("{},iommu=off", virtual_function(number)));
        let available: u64 =
            host::sh("awk '/MemAvailable/ { print $2 }' /proc/meminfo").parse().unwrap();
        if available / 1024 < TENANT_MIB {
            let mut refused = launch.spawn();
            assert_eq!(refused.wait(), Some(1));
            println!("\nThe next is refused. {}", refused.errors().trim());
            break;
        }
        guests.push(launch.boot("igbvf"));
        nic_of(&guests[number as usize], number).start_echo();
        wait_until("status is fresh", || guests[number as usize].resident_mib() == TENANT_MIB);
        add_point(&mut points, &guests);
    }
    guests.into_iter().for_each(Guest::power_off);
    points
}

/// Returns the seconds until nine tenths of the burst were back with the host.
fn burst(guest: &Guest) -> f64 {
    let resident = || host::process_bytes(guest.process.id().into(), &["RssAnon"]) / MIB;
    guest.use_memory("burst", BURST_MIB);
    let (before, start) = (resident(), Instant::now());
    guest.free_memory("burst");
    wait_until("the memory is back", || resident() + BURST_MIB * 9 / 10 <= before);
    let seconds = start.elapsed().as_secs_f64();
    wait_until("status is fresh", || guest.resident_mib() < resident() + 16);
    seconds
}

fn protected() -> Vec<Point> {
    let (mut guests, mut points, mut slowest) = (Vec::new(), Vec::new(), 0f64);
    for number in 0..TENANTS {
        let launch = launch("bounce", &virtual_function(number)).set("--balloon", REPORTING);
        let guest = launch.boot("ringfence igbvf");
        nic_of(&guest, number).start_echo();
        slowest = slowest.max(burst(&guest));
        guests.push(guest);
        add_point(&mut points, &guests);
    }
    let pinned: u64 = guests.iter().map(|it| it.status().count("pinned_bytes")).sum();
    guests
        .iter()
        .zip(0..)
        .for_each(|(guest, number)| nic_of(guest, number).assert_echo_ends_whole());
    println!("\nAll serve traffic, with every byte intact, and pin {} MiB together.", pinned / MIB);
    println!(
        "Each used and freed {BURST_MIB} MiB, of which nine tenths were back within {slowest:.0} s."
    );
    guests.into_iter().for_each(Guest::power_off);
    points
}

fn draw(lines: [(&str, &str, Vec<Point>); 2]) -> String {
    let place = |promised: u64, resident: u64| (60 + promised / 32, 250 - resident / 32);
    let ((left, bottom), (right, top)) = (place(0, 0), place(3 * HOST_MIB, HOST_MIB));
    let mut shapes = format!(
        "<path d='M{left} 60V{bottom}H{right}' fill='none' stroke='#222'/>\n\
        <path d='M{left} {top}H{right}' stroke='#888' stroke-dasharray='3'/>\
        <text x='{right}' y='{top}' dy='-5' text-anchor='end'>the host's memory</text>\n\
        <text x='10' y='50'>resident, GiB</text><text x='{right}' y='{bottom}' dy='34' text-anchor='end'>promised to running tenants, GiB</text>\n"
    );
    for gib in 0..=3 * HOST_MIB / 1024 {
        let (x, y) = (place(gib * 1024, 0).0, place(0, (gib * 1024).min(HOST_MIB)).1);
        shapes += &format!("<text x='{x}' y='{bottom}' dy='16' text-anchor='middle'>{gib}</text>");
        if gib * 1024 <= HOST_MIB {
            shapes +=
                &format!("<text x='{left}' dx='-6' y='{y}' dy='4' text-anchor='end'>{gib}</text>");
        }
    }
    for (name, colour, points) in lines {
        let places = Vec::from_iter(points.iter().map(|it| place(it.promised, it.resident)));
        let path: String = places.iter().map(|(x, y)| format!("L{x} {y}")).collect();
        shapes += &format!(
            "\n<path d='M{left} {bottom}{path}' fill='none' stroke='{colour}' stroke-width='2'/>"
        );
        shapes.extend(
            places
                .iter()
                .map(|(x, y)| format!("<circle cx='{x}' cy='{y}' r='4' fill='{colour}'/>")),
        );
        let ((x, y), count) = (places[places.len() - 1], places.len());
        let label = format!("{name}: {count} of {TENANTS} tenants run");
        shapes += &format!("<text x='{}' y='{y}' dy='-10'>{label}</text>", x.min(right - 260));
    }
    sheet(580, 300, "Tenants with a VF each, on an emulated host", &shapes)
}

pub fn run(chart: &Path) {
    println!("This host of {HOST_MIB} MiB is emulated. Each tenant has {TENANT_MIB} MiB and a VF.");
    host::sh("echo 0 >/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages");
    let _functions = host::make_virtual_functions(TENANTS);
    let head = "| tenants | promised, MiB | resident, MiB |\n| --- | --- | --- |";
    println!("\nPlain passthrough:\n\n{head}");
    let plain = passthrough();
    println!("\nringfence's default policy, with free page reporting:\n\n{head}");
    let lines = [
        ("plain passthrough", "#999", plain),
        ("ringfence, with reporting", "#4c9be8", protected()),
    ];
    std::fs::write(chart, draw(lines)).unwrap();
}
