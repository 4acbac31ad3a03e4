//! A host IOMMU and a device that behave as VFIO's do, and fail when a test says so.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use ringfence_backend::host_iommu::{Access, DmaGate, HostIommu, HostLimits};
use vm_memory::VolatileSlice;

pub const MSI_HOLE: u64 = 0xfee0_0000;
pub const AMD_HOLE: std::ops::Range<u64> = 0xfd << 32..1 << 40;
pub const END: u64 = 1 << 39;

#[derive(Default)]
pub struct State {
    /// The size, host address and access of each mapping.
    pub mappings: BTreeMap<u64, (u64, u64, Access)>,
    /// Maps that succeed before one fails with this errno.
    pub fail_map: Option<(u32, i32)>,
    pub fail_unmaps: bool,
    /// Maps and unmaps that succeed before one fails.
    pub fail_call: Option<u32>,
    /// Whether every later one fails too.
    pub fails_for_good: bool,
    pub gate_open: bool,
    pub stopped: bool,
    /// Whether a mapping went while the device could still have used it.
    pub unmapped_while_running: bool,
}

/// Fails once, when no successes are left.
pub fn count_call(successes: &mut Option<u32>) -> io::Result<()> {
    let left = successes.take();
    *successes = left.and_then(|left| left.checked_sub(1));
    if left == Some(0) { Err(io::Error::from_raw_os_error(libc::EIO)) } else { Ok(()) }
}

impl State {
    fn count_call(&mut self) -> io::Result<()> {
        count_call(&mut self.fail_call)
            .inspect_err(|_| self.fail_call = self.fails_for_good.then_some(0))
    }
}

/// Like a real one, it loses its mappings when it is closed.
struct Container(FakeHost);

impl Drop for Container {
    fn drop(&mut self) {
        self.0.state.lock().mappings.clear();
    }
}

/// One group with one device.
#[derive(Clone)]
pub struct FakeHost {
    limits: HostLimits,
    pub state: Arc<Mutex<State>>,
    /// A map waits for as long as a test holds this.
    pub pinning: Arc<Mutex<()>>,
}

impl FakeHost {
    pub fn new(max_mappings: u32) -> Self {
        let usable = vec![0..=MSI_HOLE - 1, MSI_HOLE + 0x10_0000..=END - 1];
        let limits = HostLimits::new(0x4020_1000, usable, max_mappings);
        Self { limits, state: Arc::default(), pinning: Arc::default() }
    }

    /// Its addresses fill 64 bits, but for interrupts and for the 12 GiB below 1 TiB.
    pub fn amd() -> Self {
        let usable = vec![
            0..=MSI_HOLE - 1,
            MSI_HOLE + 0x10_0000..=AMD_HOLE.start - 1,
            AMD_HOLE.end..=u64::MAX,
        ];
        Self { limits: HostLimits::new(!0xfff, usable, 65_535), ..Self::new(0) }
    }

    pub fn container(&self) -> Box<dyn HostIommu> {
        Box::new(Container(self.clone()))
    }

    /// The host address and the access that the device gets at this address.
    pub fn translate(&self, address: u64) -> Option<(u64, Access)> {
        let state = self.state.lock();
        let (start, &(size, host, access)) = state.mappings.range(..=address).next_back()?;
        (state.gate_open && address - start < size).then_some((host + address - start, access))
    }

    /// Whether a mapping has this host address, even behind a closed gate.
    pub fn pins(&self, memory: u64) -> bool {
        self.state
            .lock()
            .mappings
            .values()
            .any(|(size, host, _)| memory.wrapping_sub(*host) < *size)
    }

    pub fn bytes(&self) -> u64 {
        self.state.lock().mappings.values().map(|(size, ..)| size).sum()
    }
}

impl HostIommu for Container {
    fn name(&self) -> &'static str {
        "fake"
    }

    fn limits(&self) -> &HostLimits {
        &self.0.limits
    }

    fn map(&mut self, address: u64, memory: VolatileSlice, access: Access) -> io::Result<()> {
        drop(self.0.pinning.lock());
        let (mut state, size) = (self.0.state.lock(), memory.len() as u64);
        state.count_call()?;
        match state.fail_map.take() {
            Some((0, errno)) => return Err(io::Error::from_raw_os_error(errno)),
            later => state.fail_map = later.map(|(left, errno)| (left - 1, errno)),
        }
        let before = state.mappings.range(..address + size).next_back();
        assert!(before.is_none_or(|(start, (size, ..))| start + size <= address), "an overlap");
        assert!(
            self.0.limits.can_map(address, address + size - 1) && (access.read || access.write)
        );
        assert!(state.mappings.len() < self.0.limits.max_mappings as usize);
        state.mappings.insert(address, (size, memory.ptr_guard().as_ptr() as u64, access));
        Ok(())
    }

    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64> {
        let (mut state, mut bytes) = (self.0.state.lock(), 0);
        state.count_call()?;
        assert!(address.checked_add(size).is_some(), "type1 would ignore this range");
        if state.fail_unmaps {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        state.mappings.retain(|&start, &mut (length, ..)| {
            let inside = [start, start + length - 1].map(|at| at.wrapping_sub(address) < size);
            assert_eq!(inside[0], inside[1], "an unmap splits a mapping");
            bytes += if inside[0] { length } else { 0 };
            !inside[0]
        });
        state.unmapped_while_running |= bytes > 0 && !state.stopped;
        Ok(bytes)
    }

    fn clear(&mut self) -> io::Result<()> {
        self.unmap(0, self.0.limits.span().end() + 1).map(drop)
    }
}

impl DmaGate for FakeHost {
    fn set_open(&self, open: bool) {
        self.state.lock().gate_open = open;
    }

    fn stop(&self) {
        self.state.lock().stopped = true;
    }
}
