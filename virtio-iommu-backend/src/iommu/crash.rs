//! What a guest's kernel says of its own end, through the frontend or through pvpanic.

use std::sync::Arc;

use super::wire;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// The kernel may yet reboot by itself.
    Panic,
    PanicForGood,
    /// kdump's kernel runs.
    Dump,
}

/// It gets `None` when an ordinary kernel has started.
pub type CrashWatcher = Arc<dyn Fn(Option<Crash>) + Send + Sync>;

impl Crash {
    pub fn of(bits: u8) -> Option<Self> {
        let has = |bit| bits & bit != 0;
        match () {
            _ if has(wire::CRASH_DUMP) => Some(Self::Dump),
            _ if !has(wire::CRASH_PANIC) => None,
            _ if has(wire::CRASH_FOR_GOOD) => Some(Self::PanicForGood),
            _ => Some(Self::Panic),
        }
    }
}
