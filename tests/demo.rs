//! What `make demo` runs on the emulated host.

use ringfence_lab::host::{EDU, IGB};
use ringfence_lab::{Costs, Direction, Edu, Guest, Launch, Nic, PAGE, Stream};

fn launch(policy: &str) -> Guest {
    println!("\nLaunching Debian's kernel with ringfence.ko under {policy}...");
    Launch::new(policy).device(IGB).device(EDU).boot("ringfence igb edu")
}

fn stream(guest: &Guest) {
    let nic = Nic::up(guest, IGB);
    println!("Streaming TCP through the assigned igb NIC...");
    let (stream, costs) = Costs::of_warm_stream(guest, &nic);
    let Stream { megabits_out, megabits_in, packets, .. } = stream;
    println!(
        "  throughput           {megabits_out:.0} Mbit/s out, {megabits_in:.0} Mbit/s in (emulated)"
    );
    println!("  reuse                {:.2}% of maps", costs.reuse_percent);
    println!("  requests per packet  {:.4}, over {packets} packets", costs.requests_per_packet);
    println!(
        "  pinned memory        {:.1} MiB, {:.1}% of RAM",
        costs.pinned_mib, costs.pinned_percent
    );
}

/// The device is given one page, and then writes to the next.
fn stray_dma_lands(guest: Guest) -> bool {
    let edu = Edu::of(&guest, EDU);
    let buffer = edu.map(edu.alloc(2), PAGE, Direction::FromDevice);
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
