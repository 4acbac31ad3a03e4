//! The host IOMMU as an I/O address space of iommufd.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use iommufd_bindings::iommufd::*;
use vm_memory::VolatileSlice;

use super::deed::{Space, SpaceKind};
use super::ioctl::{ioctl, raw_ioctl};
use crate::host_iommu::{Access, HostIommu, HostLimits};

/// iommufd has no limit, but each mapping costs memory in the kernel and here.
const MAX_MAPPINGS: u32 = 1 << 20;
/// iommufd does not report its page sizes, and uses the largest that the IOMMU has and a mapping allows.
const PAGE_SIZES: u64 = 1 << 12 | 1 << 21 | 1 << 30;
const MAX_RANGES: usize = 256;
const DEVICE_BIND: u32 = 18;
const DEVICE_ATTACH: u32 = 19;

/// The kernel frees its page tables with its last device, and the rest with the file.
pub struct Iommufd {
    pub(super) space: Arc<Space>,
    id: u32,
    limits: HostLimits,
}

/// # Safety
/// `request` must be what the command takes.
unsafe fn command<T>(file: &File, command: u32, request: &mut T) -> io::Result<()> {
    // SAFETY: the caller vouches for the request.
    unsafe { raw_ioctl(file, command, std::ptr::from_mut(request).expose_provenance()) }.map(drop)
}

fn read_limits(file: &File, ioas_id: u32) -> io::Result<HostLimits> {
    let mut ranges = [iommu_iova_range::default(); MAX_RANGES];
    let mut request = iommu_ioas_iova_ranges {
        size: size_of::<iommu_ioas_iova_ranges>() as u32,
        ioas_id,
        num_iovas: MAX_RANGES as u32,
        allowed_iovas: ranges.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the request is this command's, and the kernel writes at most `num_iovas` ranges.
    unsafe { command(file, IOMMUFD_CMD_IOAS_IOVA_RANGES, &mut request) }?;
    let usable = ranges.iter().take(request.num_iovas as usize).map(|it| it.start..=it.last);
    let page_sizes = PAGE_SIZES & !request.out_iova_alignment.saturating_sub(1);
    let limits = HostLimits::new(page_sizes, usable.collect(), MAX_MAPPINGS);
    match limits.usable.is_empty() {
        true => Err(io::Error::other("the IOMMU has no usable addresses")),
        false => Ok(limits),
    }
}

impl Iommufd {
    /// A new address space, with these devices in it.
    pub(super) fn new(file: Arc<File>, devices: &[File]) -> io::Result<Self> {
        let size = size_of::<iommu_ioas_alloc>() as u32;
        let mut space = iommu_ioas_alloc { size, ..Default::default() };
        // SAFETY: the request is this command's.
        unsafe { command(&file, IOMMUFD_CMD_IOAS_ALLOC, &mut space) }?;
        let id = space.out_ioas_id;
        for device in devices {
            // SAFETY: each request starts with its size and no flags. The first has the iommufd and
            // room for an id, and the second the address space.
            unsafe {
                ioctl(device, DEVICE_BIND, &mut [16, 0, file.as_raw_fd(), 0])?;
                ioctl(device, DEVICE_ATTACH, &mut [12, 0, id])?;
            }
        }
        // Only now, because the devices narrow the addresses.
        Self::of(Space::new(file, SpaceKind::Iommufd { id }, true))
    }

    /// An address space that has its devices already.
    pub(super) fn of(space: Arc<Space>) -> io::Result<Self> {
        let SpaceKind::Iommufd { id } = space.kind else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        Ok(Self { limits: read_limits(&space.file, id)?, space, id })
    }
}

impl HostIommu for Iommufd {
    fn name(&self) -> &'static str {
        "iommufd"
    }

    fn limits(&self) -> &HostLimits {
        &self.limits
    }

    fn map(&mut self, address: u64, memory: VolatileSlice, access: Access) -> io::Result<()> {
        let mut request = iommu_ioas_map {
            size: size_of::<iommu_ioas_map>() as u32,
            flags: iommufd_ioas_map_flags_IOMMU_IOAS_MAP_FIXED_IOVA
                | if access.read { iommufd_ioas_map_flags_IOMMU_IOAS_MAP_READABLE } else { 0 }
                | if access.write { iommufd_ioas_map_flags_IOMMU_IOAS_MAP_WRITEABLE } else { 0 },
            ioas_id: self.id,
            user_va: memory.ptr_guard_mut().as_ptr() as u64,
            length: memory.len() as u64,
            iova: address,
            ..Default::default()
        };
        // SAFETY: the request is this command's. The memory is volatile, so a device may change it
        // at any time, and the kernel pins its pages, so they cannot come to hold anything else.
        unsafe { command(&self.space.file, IOMMUFD_CMD_IOAS_MAP, &mut request) }
    }

    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64> {
        let mut request = iommu_ioas_unmap {
            size: size_of::<iommu_ioas_unmap>() as u32,
            ioas_id: self.id,
            iova: address,
            length: size,
        };
        // SAFETY: the request is this command's.
        match unsafe { command(&self.space.file, IOMMUFD_CMD_IOAS_UNMAP, &mut request) } {
            Ok(()) => Ok(request.length),
            // iommufd's answer for a range without mappings.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            Err(error) => Err(error),
        }
    }

    fn clear(&mut self) -> io::Result<()> {
        if !self.space.is_ours() {
            return Ok(());
        }
        // These two numbers are its word for everything.
        self.unmap(0, u64::MAX).map(drop)
    }
}
