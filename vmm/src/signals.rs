//! The signals that stop a tenant. They wait while it launches, so that none leaves its files behind.

use std::fs;

use nix::sys::signal::{SigSet, Signal};

/// Whether the signal is in this set of the process's status.
fn is_in(set: &str, signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix(set));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as u32 - 1) & 1 == 1)
}

/// As under `nohup`.
pub fn ignores_hangups() -> bool {
    is_in("SigIgn:", Signal::SIGHUP)
}

fn stopping() -> SigSet {
    let hangup = (!ignores_hangups()).then_some(Signal::SIGHUP);
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT].into_iter().chain(hangup))
}

/// For this thread, and for the threads and processes that it starts.
pub fn hold() {
    // It fails only for an invalid set.
    let _ = stopping().thread_block();
}

/// Whether one is being held.
pub fn has_come() -> bool {
    stopping().iter().any(|signal| is_in("ShdPnd:", signal))
}

pub fn release() {
    let _ = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_unblock();
}
