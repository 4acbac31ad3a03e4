//! The signals that stop a tenant. They wait while it launches, so that none leaves its files behind.

use nix::sys::signal::{SigSet, Signal};
use procfs::FromRead;
use procfs::process::Status;

fn is_in(set: fn(Status) -> u64, signal: Signal) -> bool {
    Status::from_file("/proc/self/status").is_ok_and(|it| set(it) >> (signal as u32 - 1) & 1 == 1)
}

/// True under `nohup`, for example.
pub fn ignores_hangups() -> bool {
    is_in(|status| status.sigign, Signal::SIGHUP)
}

fn stopping() -> SigSet {
    let hangup = (!ignores_hangups()).then_some(Signal::SIGHUP);
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT].into_iter().chain(hangup))
}

/// Holds the signals for this thread, and for the threads and processes that it starts.
pub fn hold() {
    // Blocking fails only for an invalid set.
    let _ = stopping().thread_block();
}

/// Whether one is being held.
pub fn has_come() -> bool {
    stopping().iter().any(|signal| is_in(|status| status.shdpnd, signal))
}

pub fn release() {
    let _ = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_unblock();
}
