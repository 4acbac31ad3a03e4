//! What warm `persistent` costs, on each engine, beside cloud-hypervisor's unprotected `--device`.

use std::collections::BTreeMap;
use std::process::Command;

use ringfence_lab::host::{self, E1000E, IGB};
use ringfence_lab::{CMDLINE, Costs, Guest, Launch, Nic, Process, Stream};

const TRIALS: usize = 3;
const MEMORY: &str = "size=512M,shared=on";
/// Each with its decimals.
const COLUMNS: [(&str, usize); 6] = [
    ("Mbit/s out", 0),
    ("Mbit/s in", 0),
    ("KVM exits per packet", 3),
    ("requests per packet", 4),
    ("reuse, %", 2),
    ("pinned, MiB", 1),
];

fn cells(stream: &Stream) -> Vec<f64> {
    vec![stream.megabits_out, stream.megabits_in, stream.kvm_exits_per_packet]
}

fn protected(engine: &str, nic: &str) -> Vec<f64> {
    let launch = Launch::new("persistent").set("--engine", engine).set("--memory", MEMORY);
    let guest = launch.device(nic).boot("ringfence igb e1000e");
    let (stream, costs) = Costs::of_warm_stream(&guest, &Nic::up(&guest, nic));
    guest.power_off();
    [cells(&stream), vec![costs.requests_per_packet, costs.reuse_percent, costs.pinned_mib]]
        .concat()
}

fn unprotected(binary: &str) -> Vec<f64> {
    let flags = "--kernel /boot/vmlinux --initramfs /lab/guest.cpio --serial tty --console off";
    let mut command = Command::new(binary);
    command.args(flags.split(' ')).args(["--cmdline", CMDLINE, "--memory", MEMORY]);
    command.args(["--device", &format!("path={}", host::sysfs(IGB))]);
    let guest = Guest::new("", Process::spawn(&mut command));
    guest.log_in("igb");
    let nic = Nic::named(&guest, "eth0".into(), "10.0.0.3");
    Stream::warm_up(&nic);
    let stream = Stream::measure(&nic);
    guest.power_off();
    cells(&stream)
}

fn main() {
    let cloud_hypervisor = host::external("CLOUD_HYPERVISOR");
    let mut rows: BTreeMap<&str, Vec<Vec<f64>>> = BTreeMap::new();
    for trial in 1..=TRIALS {
        eprintln!("trial {trial} of {TRIALS}");
        let mut add = |row, cells| rows.entry(row).or_default().push(cells);
        add("embedded, igb", protected("embedded", IGB));
        add("embedded, e1000e", protected("embedded", E1000E));
        if let Some(binary) = &cloud_hypervisor {
            add("cloud-hypervisor, igb", protected("cloud-hypervisor", IGB));
            add("cloud-hypervisor alone, igb, unprotected", unprotected(binary));
        }
    }

    println!("Emulated hardware. The median of {TRIALS} interleaved trials, and their range.\n");
    println!(
        "| | {} |\n{}|",
        COLUMNS.map(|(name, _)| name).join(" | "),
        "| --- ".repeat(COLUMNS.len() + 1)
    );
    for (row, trials) in rows {
        print!("| {row} |");
        for (column, (_, decimals)) in COLUMNS.into_iter().enumerate() {
            let mut values: Vec<_> = trials.iter().filter_map(|cells| cells.get(column)).collect();
            values.sort_by(|left, right| left.total_cmp(right));
            if let [low, .., high] = values[..] {
                print!(
                    " {:.decimals$} ({low:.decimals$} to {high:.decimals$})",
                    values[TRIALS / 2]
                );
            }
            print!(" |");
        }
        println!();
    }
}
