//! A host IOMMU and a device that behave as VFIO's do, and fail when a test says so.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use ringfence_backend::host_iommu::{Access, DmaGate, HostIommu, HostLimits};
use vm_memory::VolatileSlice;

pub const MSI_HOLE: u64 = 0xfee0_0000;
pub const END: u64 = 1 << 39;

#[derive(Default)]
pub struct State {
    /// The size, host address and access of each mapping.
    pub mappings: BTreeMap<u64, (u64, u64, Access)>,
    /// Maps that succeed before one fails with this errno.
    pub fail_map: Option<(u32, i32)>,
    pub fail_unmaps: bool,
    pub gate_open: bool,
    pub stopped: bool,
    /// Whether a mapping went while the device could still have used it.
    pub unmapped_while_running: bool,
}

/// One group with one device.
#[derive(Clone)]
pub struct FakeHost {
    limits: HostLimits,
    pub state: Arc<Mutex<State>>,
}

impl FakeHost {
    pub fn new(max_mappings: u32) -> Self {
        let usable = vec![0..=MSI_HOLE - 1, MSI_HOLE + 0x10_0000..=END - 1];
        let limits = HostLimits { page_sizes: 0x4020_1000, usable, max_mappings };
        Self { limits, state: Arc::default() }
    }

    /// The host address and the access that the device gets at this address.
    pub fn translate(&self, address: u64) -> Option<(u64, Access)> {
        let state = self.state.lock();
        let (start, &(size, host, access)) = state.mappings.range(..=address).next_back()?;
        (state.gate_open && address - start < size).then_some((host + address - start, access))
    }

    pub fn bytes(&self) -> u64 {
        self.state.lock().mappings.values().map(|(size, ..)| size).sum()
    }
}

impl HostIommu for FakeHost {
    fn name(&self) -> &'static str {
        "fake"
    }

    fn limits(&self) -> &HostLimits {
        &self.limits
    }

    fn map(&mut self, address: u64, memory: VolatileSlice, access: Access) -> io::Result<()> {
        let (mut state, size) = (self.state.lock(), memory.len() as u64);
        match state.fail_map.take() {
            Some((0, errno)) => return Err(io::Error::from_raw_os_error(errno)),
            later => state.fail_map = later.map(|(left, errno)| (left - 1, errno)),
        }
        let before = state.mappings.range(..address + size).next_back();
        assert!(before.is_none_or(|(start, (size, ..))| start + size <= address), "an overlap");
        assert!(self.limits.can_map(address, address + size - 1) && (access.read || access.write));
        assert!(state.mappings.len() < self.limits.max_mappings as usize);
        state.mappings.insert(address, (size, memory.ptr_guard().as_ptr() as u64, access));
        Ok(())
    }

    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64> {
        let (mut state, mut bytes) = (self.state.lock(), 0);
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
}

impl DmaGate for FakeHost {
    fn set_open(&self, open: bool) {
        self.state.lock().gate_open = open;
    }

    fn stop(&self) {
        self.state.lock().stopped = true;
    }
}
