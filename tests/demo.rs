//! What `make demo` runs on the emulated host.

use ringfence_lab::host::{EDU, IGB};
use ringfence_lab::{Costs, Edu, Guest, Launch, Nic, Stream};

fn launch() -> Guest {
    println!("\nLaunching Debian's kernel with ringfence.ko, and no --policy...");
    let guest = Launch::by_default().device(IGB).device(EDU).boot("ringfence igb edu");
    println!("The policy in force is {}.", guest.status().text("policy_in_force").unwrap());
    guest
}

/// What status says of each device's driver.
fn show_what_is_copied(guest: &Guest) {
    println!("It copies only what is known to be safe to copy, and maps the rest in place:");
    let status = guest.operate("status");
    let rows = ["  driver", "  copied", "  in place", "  because"];
    let lines = status.lines().filter(|line| rows.iter().any(|row| line.starts_with(row)));
    lines.for_each(|line| println!("{line}"));
}

fn stream(guest: &Guest) {
    let nic = Nic::up(guest, IGB);
    println!("Streaming TCP through the assigned igb NIC...");
    let (stream, costs) = Costs::of_warm_stream(guest, &nic);
    let Stream { megabits_out, megabits_in, packets, .. } = stream;
    println!(
        "  throughput           {megabits_out:.0} Mbit/s out, {megabits_in:.0} Mbit/s in (emulated)"
    );
    println!("  without an exit      {:.2}% of maps", costs.reuse_percent);
    println!("  requests per packet  {:.4}, over {packets} packets", costs.requests_per_packet);
    println!(
        "  pinned memory        {:.1} MiB, {:.1}% of RAM",
        costs.pinned_mib, costs.pinned_percent
    );
    nic.down();
}

fn outcome(landed: bool) -> &'static str {
    if landed { "LANDED" } else { "was STOPPED" }
}

/// The device is given one page, and then writes to the next.
fn stray_write_lands(edu: &Edu) -> bool {
    let [within, beyond] = edu.reaches_a_buffer_and_beyond(edu.alloc(2));
    assert!(within, "the device cannot write to its own buffer");
    println!("  A write to its buffer lands. A stray write past the buffer {}.", outcome(beyond));
    beyond
}

fn neighbour_is_read(edu: &Edu) -> bool {
    let is_read = edu.reads_a_neighbour();
    println!("  A read of the bytes behind a packet, in the same page, {}.", outcome(is_read));
    is_read
}

fn next_owner_is_reached(edu: &Edu) -> [bool; 2] {
    let reached = edu.reaches_next_owner(0, || {});
    let [read, write] = reached.map(outcome);
    println!(
        "  Its page is freed, and gets another owner. A read of it {read}, and a write {write}."
    );
    reached
}

fn main() {
    println!("This host, its IOMMU and its devices are emulated by QEMU.");
    println!("Speeds say nothing of real hardware; counts and protection carry over.");
    let guest = launch();
    show_what_is_copied(&guest);
    stream(&guest);
    println!(
        "\nA device goes astray under the default. Its driver is unknown, so it gets no copies:"
    );
    let edu = Edu::of(&guest, EDU);
    assert!(!stray_write_lands(&edu) && next_owner_is_reached(&edu) == [false; 2]);
    assert!(neighbour_is_read(&edu));
    println!("The same with a driver that is in the table:");
    let edu = Edu::with_copies(&guest, EDU);
    assert!(!stray_write_lands(&edu) && next_owner_is_reached(&edu) == [false; 2]);
    assert!(!neighbour_is_read(&edu));
    for (policy, strays) in [("persistent", false), ("direct-map", true)] {
        println!("The same after `ringfence policy set {} {policy}`:", guest.name);
        guest.switch_to(&format!("{policy}{}", if strays { "" } else { ",idle=60s" }));
        assert_eq!(stray_write_lands(&edu), strays);
        assert_eq!(next_owner_is_reached(&edu), [true; 2], "it misses, so it proves nothing");
    }
    guest.power_off();
}
