//! Exits for each DMA buffer on a bulk TCP stream, under each policy that has any to speak of.
//! Arguments name the policies to measure in place of the usual ones.

use std::time::Instant;

use ringfence_lab::host::{E1000E, IGB};
use ringfence_lab::{Guest, Launch, MIB, Nic};

const POLICIES: [&str; 11] = [
    "single-use,invalidation=deferred,maps=doorbell",
    "single-use,invalidation=deferred,maps=immediate",
    "single-use,maps=doorbell",
    "single-use,maps=immediate",
    "shared,invalidation=deferred,maps=receive",
    "shared,invalidation=deferred,maps=doorbell",
    "shared,invalidation=deferred,maps=immediate",
    "shared,maps=doorbell",
    "shared,maps=immediate",
    "software",
    "bounce",
];
const TRIALS: usize = 3;
const BYTES: u64 = 16 * MIB;

/// Exits for each buffer, and Mbit/s.
fn measure(guest: &Guest, nic: &Nic, transfer: impl FnOnce()) -> [f64; 2] {
    // A received packet is one buffer, whether or not its driver mapped the page anew for it.
    let (received, before, start) = (nic.statistic("rx_packets"), guest.status(), Instant::now());
    transfer();
    let (seconds, after) = (start.elapsed().as_secs_f64(), guest.status());
    let buffers =
        after.since(&before, "guest/maps/to_device") + nic.statistic("rx_packets") - received;
    let exits = after.since(&before, "host/exits") + after.since(&before, "host/register_exits");
    [exits as f64 / buffers as f64, (8 * BYTES) as f64 / 1e6 / seconds]
}

/// The exits out and in, and then the speeds.
fn medians(guest: &Guest, address: &str) -> [f64; 4] {
    let nic = Nic::up(guest, address);
    let trial = |_| {
        let [exits_out, speed_out] = measure(guest, &nic, || nic.send(BYTES));
        let [exits_in, speed_in] = measure(guest, &nic, || nic.receive(BYTES));
        [exits_out, exits_in, speed_out, speed_in]
    };
    // The first only warms up.
    let trials: Vec<_> = (0..=TRIALS).map(trial).collect();
    nic.down();
    std::array::from_fn(|column| {
        let mut values: Vec<_> = trials[1..].iter().map(|trial| trial[column]).collect();
        values.sort_by(f64::total_cmp);
        values[TRIALS / 2]
    })
}

fn main() {
    let mut policies: Vec<_> = std::env::args().skip(1).collect();
    if policies.is_empty() {
        policies = POLICIES.map(String::from).into();
    }
    println!("Emulated hardware. The median of {TRIALS} trials.\n");
    println!(
        "| policy | NIC | exits out | exits in | Mbit/s out | Mbit/s in |\n{}|",
        "| --- ".repeat(6)
    );
    for policy in policies {
        let guest = Launch::new(&policy).device(IGB).device(E1000E).boot("ringfence igb e1000e");
        for (name, address) in [("igb", IGB), ("e1000e", E1000E)] {
            let [exits_out, exits_in, speed_out, speed_in] = medians(&guest, address);
            println!(
                "| `{policy}` | {name} | {exits_out:.3} | {exits_in:.3} | {speed_out:.0} | {speed_in:.0} |"
            );
        }
        guest.power_off();
    }
}
