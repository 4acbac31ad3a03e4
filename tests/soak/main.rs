//! Two tenants under checked traffic, while one or the other is disturbed. docs/testing.md describes it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clap::Parser;
use ringfence_lab::host::{self, E1000E, EDU, IGB, SECOND_EDU};
use ringfence_lab::{MIB, assert_becomes};

mod disturbances;
mod moves;
mod tenant;
mod traffic;

use disturbances::DISTURBANCES;
use tenant::Tenant;

#[derive(Parser)]
struct Plan {
    #[arg(long, default_value_t = 30)]
    minutes: u64,
    /// How often a guest migrates, before the disturbances begin.
    #[arg(long, default_value_t = 50)]
    moves: u32,
    /// Repeats the choices of an earlier run.
    #[arg(long, default_value_t = fastrand::u64(..))]
    seed: u64,
}

/// Of the whole host: pinned pages, pages of IOMMU tables, KVM's machines, and tenants' sockets.
fn hosts_holdings() -> [u64; 4] {
    let number = |script| host::sh(script).parse().unwrap();
    let tables = host::iommu_table_pages();
    [
        number(
            "awk '/foll_pin_acq/ { n += $2 } /foll_pin_rel/ { n -= $2 } END { print n }' /proc/vmstat",
        ),
        tables,
        number("find /sys/kernel/debug/kvm -mindepth 1 -maxdepth 1 -type d | wc -l"),
        number("mkdir -p /run/ringfence; ls -I '*.last-*' /run/ringfence | wc -l"),
    ]
}

fn main() {
    let Plan { minutes, moves, seed } = Plan::parse();
    println!("Soaking for {minutes} minutes, with --seed {seed}");
    fastrand::seed(seed);
    let before = hosts_holdings();
    moves::move_back_and_forth(moves);
    assert_becomes("what the host holds after the moves", before[2..].to_vec(), || {
        hosts_holdings()[2..].to_vec()
    });
    let before = hosts_holdings();
    let mut tenants = [Tenant::launch(IGB, EDU), Tenant::launch(E1000E, SECOND_EDU)];
    tenants.iter().for_each(|tenant| traffic::assert_a_wrong_byte_counts(&tenant.guest));
    assert_ne!(hosts_holdings()[0], before[0], "the host does not count pinned pages");

    let (start, mut done, mut deck) = (Instant::now(), BTreeMap::<_, u32>::new(), Vec::new());
    while start.elapsed() < Duration::from_secs(60 * minutes) {
        // Dealt like cards, so that each tenant meets each disturbance.
        if deck.is_empty() {
            deck.extend(DISTURBANCES.iter().flat_map(|it| [(0, it), (1, it)].repeat(it.weight)));
            fastrand::shuffle(&mut deck);
        }
        let (index, disturbance) = deck.pop().unwrap();
        let [first, second] = &mut tenants;
        let (victim, bystander) = if index == 0 { (first, second) } else { (second, first) };
        println!(
            "{:4} s: {} under {}: {}",
            start.elapsed().as_secs(),
            victim.guest.name,
            victim.policy,
            disturbance.name
        );
        let undisturbed = bystander.mishaps();
        (disturbance.apply)(victim);
        victim.assert_well();
        bystander.assert_traffic_goes_on();
        assert_eq!(bystander.mishaps(), undisturbed, "the other tenant noticed");
        *done.entry(disturbance.name).or_default() += 1;
    }

    let checked: u64 = tenants.map(Tenant::end).iter().sum();
    assert_becomes("what the host holds", before, hosts_holdings);
    println!("Passed, in emulation: {} MiB came back whole, through {done:?}", checked / MIB);
}
