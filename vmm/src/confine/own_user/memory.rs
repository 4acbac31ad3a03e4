//! A bound on all of a tenant's memory. A unit cannot know how large its guest is, so the tenant sets
//! its own within the unit's cgroup.

use std::path::Path;
use std::{fs, io};

use procfs::{FromRead, ProcessCGroups};

/// The allowance for ringfence or cloud-hypervisor themselves, and for the page cache of disks.
const PROCESS: u64 = 1 << 30;
/// The allowance for each device, for the kernel's records of a million mappings. Page tables come on top.
const MAPPINGS: u64 = 256 << 20;

fn bound(memory_bytes: u64, devices: u64) -> u64 {
    let tables = (memory_bytes / 16).saturating_mul(devices + 1);
    memory_bytes.saturating_add(tables).saturating_add(PROCESS + devices * MAPPINGS)
}

/// Does nothing unless systemd has left the cgroup and its memory to this process.
pub fn bound_memory(memory_bytes: u64, devices: usize) -> io::Result<()> {
    let cgroups = ProcessCGroups::from_file("/proc/self/cgroup").map_err(io::Error::other)?;
    let Some(unified) = cgroups.0.iter().find(|cgroup| cgroup.hierarchy == 0) else {
        return Ok(());
    };
    let unit = Path::new("/sys/fs/cgroup").join(unified.pathname.trim_start_matches('/'));
    let is_delegated = ["user.delegate", "trusted.delegate"]
        .iter()
        .any(|mark| rustix::fs::getxattr(&unit, *mark, &mut [0u8; 8]).is_ok());
    let is_alone =
        fs::read_to_string(unit.join("cgroup.procs")).is_ok_and(|all| all.lines().count() == 1);
    if !is_delegated || !is_alone || !unit.join("memory.max").exists() {
        return Ok(());
    }
    let own = unit.join("tenant");
    fs::create_dir_all(&own)?;
    fs::write(own.join("cgroup.procs"), "0")?;
    fs::write(unit.join("cgroup.subtree_control"), "+memory")?;
    fs::write(own.join("memory.max"), bound(memory_bytes, devices as u64).to_string())
}
