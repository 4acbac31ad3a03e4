//! Log lines that a guest can cause are limited, and the dropped ones counted.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(5);

/// Logs a warning, at most ten times in five seconds from each place.
#[macro_export]
macro_rules! guest_warn {
    ($($format:tt)*) => {{
        static LIMIT: $crate::rate_limit::RateLimit = $crate::rate_limit::RateLimit::new();
        LIMIT.warn(format_args!($($format)*));
    }};
}

#[derive(Default)]
pub struct RateLimit(Mutex<Window>);

#[derive(Default)]
struct Window {
    start: Option<Instant>,
    logged: u32,
    dropped: u64,
}

impl Window {
    /// If a line may be logged now: how many were dropped before it.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.start.is_none_or(|start| now - start >= PERIOD) {
            (self.start, self.logged) = (Some(now), 0);
        }
        if self.logged == BURST {
            self.dropped += 1;
            return None;
        }
        self.logged += 1;
        Some(std::mem::take(&mut self.dropped))
    }
}

impl RateLimit {
    pub const fn new() -> Self {
        Self(Mutex::new(Window { start: None, logged: 0, dropped: 0 }))
    }

    pub fn warn(&self, message: Arguments) {
        let admitted = self.0.lock().admit(Instant::now());
        match admitted {
            Some(0) => log::warn!("{message}"),
            Some(dropped) => log::warn!("{message} (and {dropped} more like it)"),
            None => {}
        }
    }
}

#[test]
fn a_flood_is_cut_and_counted() {
    let (mut window, start) = (Window::default(), Instant::now());
    assert_eq!((0..1000).filter_map(|_| window.admit(start)).count(), BURST as usize);
    assert_eq!(window.admit(start + PERIOD), Some(990));
}
