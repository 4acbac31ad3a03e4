//! When a device's DMA may be left over from an earlier driver. A NIC that was not truly reset goes
//! back to its old rings as soon as it is a bus master again, and until its new driver resets it.

use std::time::{Duration, Instant};

/// For a driver to reset its device, and for the kernel's report of a fault to arrive.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub enum Leftovers {
    #[default]
    None,
    /// The device has not been a bus master since it was left.
    Waiting,
    Until(Instant),
}

impl Leftovers {
    pub fn note_mastering(&mut self, now: Instant) {
        if let Self::Waiting = self {
            *self = Self::Until(now + GRACE);
        }
    }

    pub fn are_possible(self, now: Instant) -> bool {
        match self {
            Self::None => false,
            Self::Waiting => true,
            Self::Until(end) => now < end,
        }
    }
}

#[test]
fn the_grace_starts_with_bus_mastering_and_cannot_be_drawn_out() {
    let (start, mut leftovers) = (Instant::now(), Leftovers::Waiting);
    assert!(leftovers.are_possible(start + 10 * GRACE));
    leftovers.note_mastering(start);
    leftovers.note_mastering(start + GRACE / 2);
    assert!(leftovers.are_possible(start + GRACE / 2) && !leftovers.are_possible(start + GRACE));
    assert!(!Leftovers::None.are_possible(start));
}
