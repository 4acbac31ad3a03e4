//! What `make demo` runs on the emulated host.

use std::time::Instant;

use ringfence_lab::host::{EDU, IGB};
use ringfence_lab::{Edu, Guest, Launch, MIB, Nic, PAGE};

const WARM_UP: u64 = 32 * MIB;
const MEASURED: u64 = 64 * MIB;

fn launch(policy: &str) -> Guest {
    println!("\nLaunching Debian's kernel with ringfence.ko under {policy}...");
    Launch::new(policy).device(IGB).device(EDU).boot("ringfence igb edu")
}

fn megabits_per_second(transfer: impl FnOnce(u64)) -> f64 {
    let start = Instant::now();
    transfer(MEASURED);
    (MEASURED * 8) as f64 / 1e6 / start.elapsed().as_secs_f64()
}

fn stream(guest: &Guest) {
    let nic = Nic::up(guest, IGB);
    println!("Streaming TCP through the assigned igb NIC...");
    nic.send(WARM_UP);
    nic.receive(WARM_UP);
    let (before, packets_before) = (guest.status(), nic.packets());
    let sent = megabits_per_second(|bytes| nic.send(bytes));
    let received = megabits_per_second(|bytes| nic.receive(bytes));
    let (after, packets) = (guest.status(), nic.packets() - packets_before);

    let [maps, reuses, requests] = ["guest/maps", "guest/reuses", "host/requests"]
        .map(|path| after.since(&before, path) as f64);
    let [pinned, memory] =
        ["pinned_bytes", "memory_bytes"].map(|path| after.count(path) as f64 / MIB as f64);
    println!("  throughput           {sent:.0} Mbit/s out, {received:.0} Mbit/s in (emulated)");
    println!("  reuse                {:.2}% of {maps} maps", 100.0 * reuses / maps);
    println!("  requests per packet  {:.4} ({requests} for {packets})", requests / packets as f64);
    println!(
        "  pinned memory        {pinned:.1} of {memory} MiB ({:.1}%)",
        100.0 * pinned / memory
    );
}

/// The device is given one page, and then writes to the next.
fn stray_dma_lands(guest: Guest) -> bool {
    let edu = Edu::of(&guest, EDU);
    let buffer = edu.map(edu.alloc(2), PAGE, ringfence_lab::Direction::FromDevice);
    assert!(edu.can_write(&buffer), "the device cannot write to its own buffer");
    let victim = buffer.phys + PAGE;
    let landed = edu.write_lands(buffer.aim_at(victim), victim);
    let outcome = if landed { "LANDED: guest memory is corrupt" } else { "was STOPPED" };
    println!("A device's write to its buffer lands. Its stray write past the buffer {outcome}.");
    guest.power_off();
    landed
}

fn main() {
    println!("This host, its IOMMU and its devices are emulated by QEMU.");
    println!("Speeds say nothing of real hardware; counts and protection carry over.");
    let protected = launch("persistent");
    stream(&protected);
    assert!(!stray_dma_lands(protected), "persistent did not stop the stray write");
    assert!(stray_dma_lands(launch("direct-map")), "the stray write missed, so it proves nothing");
}
