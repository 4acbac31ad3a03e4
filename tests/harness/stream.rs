//! Measures a TCP stream, out and then in, once it is warm.

use std::time::Instant;

use crate::{Guest, MIB, Nic, host};

const BYTES: u64 = 96 * MIB;
const WARM_UP_ROUNDS: u32 = 2;

pub struct Stream {
    pub megabits_out: f64,
    pub megabits_in: f64,
    pub packets: u64,
    pub kvm_exits_per_packet: f64,
}

pub struct Costs {
    pub reuse_percent: f64,
    pub requests_per_packet: f64,
    pub pinned_mib: f64,
    pub pinned_percent: f64,
}

fn megabits_per_second(transfer: impl FnOnce(u64)) -> f64 {
    let start = Instant::now();
    transfer(BYTES);
    (BYTES * 8) as f64 / 1e6 / start.elapsed().as_secs_f64()
}

/// The host's total, so only one guest may run.
fn exits() -> f64 {
    host::sh("cat /sys/kernel/debug/kvm/exits").parse().unwrap()
}

impl Stream {
    pub fn warm_up(nic: &Nic) {
        for _ in 0..WARM_UP_ROUNDS {
            nic.send(BYTES);
            nic.receive(BYTES);
        }
    }

    pub fn measure(nic: &Nic) -> Self {
        let (packets_before, before) = (nic.packets(), exits());
        let megabits_out = megabits_per_second(|bytes| nic.send(bytes));
        let megabits_in = megabits_per_second(|bytes| nic.receive(bytes));
        let (after, packets) = (exits(), nic.packets() - packets_before);
        let kvm_exits_per_packet = (after - before) / packets as f64;
        Self { megabits_out, megabits_in, packets, kvm_exits_per_packet }
    }
}

impl Costs {
    pub fn of_warm_stream(guest: &Guest, nic: &Nic) -> (Stream, Self) {
        Stream::warm_up(nic);
        let (before, stream, after) = (guest.status(), Stream::measure(nic), guest.status());
        let [maps, reuses, requests] = ["guest/maps", "guest/reuses", "host/requests"]
            .map(|path| after.since(&before, path) as f64);
        let [pinned, memory] =
            ["pinned_bytes", "memory_bytes"].map(|path| after.count(path) as f64);
        let costs = Self {
            reuse_percent: 100.0 * reuses / maps,
            requests_per_packet: requests / stream.packets as f64,
            pinned_mib: pinned / MIB as f64,
            pinned_percent: 100.0 * pinned / memory,
        };
        (stream, costs)
    }
}
