//! What an operator waits for, and what the process adds to a tenant's memory.

use std::time::Instant;

use ringfence_lab::host::{self, E1000E, IGB};
use ringfence_lab::{Launch, MIB, Nic};
use ringfence_policies::{POLICIES, Reach};
use rustix::process::Signal;

const ROUNDS: usize = 3;
const TENANTS: usize = 16;

fn print(name: &str, unit: &str, mut values: Vec<f64>) {
    values.sort_by(f64::total_cmp);
    let (low, median, high) = (values[0], values[values.len() / 2], values[values.len() - 1]);
    println!("| {name} | {median:.1} {unit} ({low:.1} to {high:.1}) |");
}

/// Resident memory apart from the guest's RAM, in MiB. Shared libraries count in full.
fn overhead(pid: u32) -> f64 {
    let sum = "/^Size:/ { size = $2 } /^Rss:/ && size < 500000 { sum += $2 } END { print sum }";
    host::sh(&format!("awk '{sum}' /proc/{pid}/smaps")).parse::<f64>().unwrap() / 1024.0
}

fn switching() {
    let guest =
        Launch::new("persistent").vcpus(2).device(IGB).device(E1000E).boot("ringfence igb e1000e");
    let mut memory = Vec::new();
    for (name, address) in [("igb", IGB), ("e1000e", E1000E)] {
        let nic = Nic::up(&guest, address);
        let (mut commands, mut pauses) = (Vec::new(), Vec::new());
        for policy in POLICIES.iter().cycle().take(ROUNDS * POLICIES.len()) {
            let (line, start) =
                (format!("policy set {} {}", guest.name, policy.name), Instant::now());
            let (code, reports) = host::ringfence(&line);
            assert_eq!(code, 0, "{reports}");
            match reports[0]["pause_ms"].as_f64().unwrap() {
                0.0 if policy.reach == Reach::AllRam => {}
                0.0 => commands.push(start.elapsed().as_secs_f64() * 1000.0),
                pause => pauses.push(pause / 1000.0),
            }
            nic.receive(4 * MIB);
            memory.push(overhead(guest.process.id()));
        }
        print(&format!("`policy set`, live, {name}"), "ms", commands);
        print(&format!("pause of a drain or a restart, {name}"), "s", pauses);
        nic.down();
    }
    let start_up = |_| {
        let start = Instant::now();
        host::ringfence("policy list");
        start.elapsed().as_secs_f64() * 1000.0
    };
    print("a command that asks no tenant", "ms", (0..9).map(start_up).collect());
    print("the process's own memory", "MiB", memory);
    guest.power_off();
}

/// Until the guest has loaded the frontend and the NIC's driver, whether or not it has the NIC.
fn launching() {
    let cases = ["512M", "4G"].into_iter().flat_map(|size| [(size, false), (size, true)]);
    let mut times = Vec::from_iter(cases.map(|case| (case, Vec::new())));
    for _ in 0..ROUNDS {
        for ((size, has_nic), seconds) in &mut times {
            let launch = Launch::new("persistent").set("--memory", &format!("size={size}"));
            let launch = if *has_nic { launch.device(IGB) } else { launch };
            let (start, guest) = (Instant::now(), launch.boot("ringfence igb"));
            seconds.push(start.elapsed().as_secs_f64());
            guest.power_off();
        }
    }
    for ((size, has_nic), seconds) in times {
        let device = if has_nic { "igb under `persistent`" } else { "no device" };
        print(&format!("launch of {size}, {device}"), "s", seconds);
    }
}

fn listing() {
    let boot = |_| Launch::new("persistent").set("--memory", "size=192M").boot("");
    let tenants: Vec<_> = (0..TENANTS).map(boot).collect();
    tenants[0].process.signal(Signal::STOP);
    let trial = |_| {
        let (start, answers) = (Instant::now(), host::ringfence("list").1);
        let answered = answers.as_array().unwrap().iter().filter(|it| it["error"].is_null());
        assert_eq!(answered.count(), TENANTS - 1);
        start.elapsed().as_secs_f64() * 1000.0
    };
    print("`list` of 16 tenants, one of them hung", "ms", (0..9).map(trial).collect());
}

pub fn run() {
    println!("Emulated hardware. Medians, and ranges.\n\n| | |\n| --- | --- |");
    launching();
    switching();
    listing();
}
