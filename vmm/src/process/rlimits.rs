//! The process's resource limits.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// Each interrupt vector takes two descriptors, and a NIC can have 2048 vectors.
pub fn raise_soft_limits() {
    let limit = getrlimit(Resource::Nofile);
    // The lower limit serves most tenants.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// The bytes that VFIO lets this process pin, if there is a limit.
pub fn memlock() -> Option<u64> {
    let capable =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    // VFIO honours the capability only in the first user namespace, which maps every id.
    let first_namespace = fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    getrlimit(Resource::Memlock).current.filter(|_| !(capable && first_namespace))
}
