//! Launches tenants on the lab's emulated host and drives their guests.

use std::fmt::Debug;
use std::time::{Duration, Instant};

mod disk;
mod edu;
mod failing;
mod flat;
mod guest;
mod guide;
mod hijack;
pub mod host;
mod launch;
mod memory;
mod moving;
mod net;
mod process;
mod reach;
mod status;
mod stock;
mod stream;
mod wire;

pub use disk::Disk;
pub use edu::{Buffer, Direction, Edu, PAGE, ways};
pub use failing::{Call, FailingHost};
pub use flat::FlatTest;
pub use guest::Guest;
pub use guide::Guide;
pub use hijack::Hijacked;
pub use launch::{CMDLINE, Launch};
pub use memory::{Cgroup, REPORTING, add_zram};
pub use moving::{Awaiting, Installation};
pub use net::{Conversation, Nic};
pub use process::Process;
pub use reach::Reach;
pub use status::Status;
pub use stock::as_on_stock;
pub use stream::{Costs, Stream};
pub use wire::{Fate, Frame, Wire};

/// For any one step. It is generous because it only turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(180);

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

/// For what settles a moment after its cause.
#[track_caller]
pub fn assert_becomes<T: PartialEq + Debug>(what: &str, expected: T, mut read: impl FnMut() -> T) {
    let start = Instant::now();
    while read() != expected {
        if start.elapsed() >= DEADLINE {
            return assert_eq!(read(), expected, "{what}");
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
