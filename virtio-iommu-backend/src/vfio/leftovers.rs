//! When a device's DMA may be left over from an earlier driver. A NIC that was not truly reset goes
//! back to its old rings as soon as it is a bus master again, and until its new driver resets it.

use std::time::{Duration, Instant};

/// For a driver to reset its device, and for the kernel's report of a fault to arrive.
const GRACE: Duration = Duration::from_secs(5);

/// For one boot.
#[derive(Clone, Copy, Default)]
pub struct Leftovers {
    /// Whether the device has some, and has not been a bus master since.
    are_waiting: bool,
    until: Option<Instant>,
    was_left_running: bool,
}

impl Leftovers {
    pub fn after_reset(is_weak: bool) -> Self {
        Self { are_waiting: is_weak, ..Self::default() }
    }

    /// Only the first time counts, or a guest could keep all faults from being charged.
    pub fn note_left_running(&mut self) {
        self.are_waiting |= !std::mem::replace(&mut self.was_left_running, true);
    }

    pub fn note_mastering(&mut self, now: Instant) {
        if std::mem::take(&mut self.are_waiting) {
            self.until = Some(now + GRACE);
        }
    }

    pub fn are_possible(self, now: Instant) -> bool {
        self.are_waiting || self.until.is_some_and(|end| now < end)
    }
}

#[test]
fn the_grace_starts_with_bus_mastering_and_cannot_be_drawn_out() {
    let (start, mut leftovers) = (Instant::now(), Leftovers::after_reset(true));
    assert!(leftovers.are_possible(start + 10 * GRACE));
    leftovers.note_mastering(start);
    leftovers.note_mastering(start + GRACE / 2);
    assert!(leftovers.are_possible(start + GRACE / 2) && !leftovers.are_possible(start + GRACE));

    let mut leftovers = Leftovers::after_reset(false);
    assert!(!leftovers.are_possible(start));
    for (now, is_excused) in [(start, true), (start + GRACE, false)] {
        leftovers.note_left_running();
        leftovers.note_mastering(now);
        assert_eq!(leftovers.are_possible(now), is_excused);
    }
}
