//! The host's NUMA nodes and CPUs, and keeping a process on some of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, ensure};
use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::device::names_in;

const NODES: &str = "/sys/devices/system/node";
/// Linux's limit on x86.
const MAX_NODES: usize = 1024;

pub type Cpus = BTreeSet<usize>;

/// Reads a list such as `0,2-5`, and keeps its order.
pub fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let number = |text: &str| text.trim().parse().ok().filter(|cpu| *cpu < CpuSet::MAX_CPU);
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
    };
    Some(text.split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The node of the device at this sysfs path. A host with one node names none.
pub fn node_of(device: &Path) -> Option<u32> {
    fs::read_to_string(device.join("numa_node")).ok()?.trim().parse().ok()
}

/// Each node with its CPUs.
pub fn nodes() -> BTreeMap<u32, Cpus> {
    let describe = |name: String| {
        let cpus = fs::read_to_string(Path::new(NODES).join(&name).join("cpulist")).ok()?;
        Some((
            name.strip_prefix("node")?.parse().ok()?,
            cpu_list(&cpus).into_iter().flatten().collect(),
        ))
    };
    names_in(NODES).into_iter().filter_map(describe).collect()
}

/// The CPUs that the process's first thread may run on.
pub fn own_cpus() -> io::Result<Cpus> {
    let set = sched_getaffinity(Some(getpid()))?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect())
}

/// Binds the calling thread, and the threads and processes that it starts.
pub fn run_on(cpus: &Cpus) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// Refuses a CPU that is offline, or outside the process's cpuset. Call it in the first thread.
pub fn check_can_run_on(cpus: &Cpus) -> anyhow::Result<()> {
    let before = own_cpus()?;
    let granted = run_on(cpus).and_then(|()| own_cpus()).unwrap_or_default();
    run_on(&before)?;
    let Some(cpu) = cpus.difference(&granted).next() else { return Ok(()) };
    anyhow::bail!("this host has no CPU {cpu} that the tenant may use; `lscpu -e` lists them")
}

/// A full node makes the memory come from another. The alternative would be to kill a tenant.
#[allow(unsafe_code)]
fn prefer_memory_of(node: usize) -> io::Result<()> {
    let mut mask = [0u64; MAX_NODES / 64];
    mask[node / 64] = 1 << (node % 64);
    // SAFETY: the call only reads the mask, which has one bit less than its last argument says.
    match unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask.as_ptr(), MAX_NODES + 1)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Keeps the calling thread, its memory, and all that it starts, on this node.
pub fn move_to(node: u32) -> anyhow::Result<()> {
    let nodes = nodes();
    let of_node = nodes.get(&node).with_context(|| {
        format!("this host has no node {node}; it has {:?}", Vec::from_iter(nodes.keys()))
    })?;
    // CPUs that the host has isolated, or kept from the tenant, stay out.
    let cpus = of_node & &own_cpus()?;
    ensure!(
        !cpus.is_empty(),
        "the tenant may use no CPU of node {node}; let it use one, or set numa to off"
    );
    run_on(&cpus)?;
    prefer_memory_of(node as usize).with_context(|| format!("cannot use the memory of node {node}"))
}

#[test]
fn a_list_of_cpus_keeps_its_order_and_its_limits() {
    assert_eq!(cpu_list("7, 2-4\n"), Some(vec![7, 2, 3, 4]));
    assert!(["", "3-2", "1,", "0-99999999"].iter().all(|text| cpu_list(text).is_none()));
}
