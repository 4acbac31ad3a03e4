//! The host IOMMU as an I/O address space of iommufd.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use iommufd_bindings::iommufd::*;
use iommufd_ioctls::IommufdError;
use vfio_ioctls::VfioIommufd;
use vm_memory::VolatileSlice;

use crate::host_iommu::{Access, HostIommu, HostLimits};

/// iommufd has no limit, but each mapping costs memory in the kernel and here.
const MAX_MAPPINGS: u32 = 1 << 20;
/// iommufd does not report its page sizes, and uses the largest that the IOMMU has and a mapping allows.
const PAGE_SIZES: u64 = 1 << 12 | 1 << 21 | 1 << 30;
const MAX_RANGES: usize = 256;

pub struct Iommufd {
    space: Arc<VfioIommufd>,
    limits: HostLimits,
}

fn read_limits(space: &VfioIommufd) -> io::Result<HostLimits> {
    let mut ranges = [iommu_iova_range::default(); MAX_RANGES];
    let mut request = iommu_ioas_iova_ranges {
        size: size_of::<iommu_ioas_iova_ranges>() as u32,
        ioas_id: space.ioas().id(),
        num_iovas: MAX_RANGES as u32,
        allowed_iovas: ranges.as_mut_ptr() as u64,
        ..Default::default()
    };
    let number = u32::from(IOMMUFD_TYPE) << 8 | IOMMUFD_CMD_IOAS_IOVA_RANGES;
    // SAFETY: the request is this ioctl's, and the kernel writes at most `num_iovas` ranges.
    if unsafe { libc::ioctl(space.iommufd().as_raw_fd(), number as _, &mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let usable = ranges.iter().take(request.num_iovas as usize).map(|it| it.start..=it.last);
    let page_sizes = PAGE_SIZES & !request.out_iova_alignment.saturating_sub(1);
    let limits = HostLimits::new(page_sizes, usable.collect(), MAX_MAPPINGS);
    match limits.usable.is_empty() {
        true => Err(io::Error::other("the IOMMU has no usable addresses")),
        false => Ok(limits),
    }
}

fn os_error(error: IommufdError) -> io::Error {
    match error {
        IommufdError::IommuIoasMap(errno) | IommufdError::IommuIoasUnmap(errno) => errno.into(),
        other => io::Error::other(other),
    }
}

impl Iommufd {
    /// The address space's devices must be attached already, because they narrow its addresses.
    pub(super) fn new(space: Arc<VfioIommufd>) -> io::Result<Self> {
        Ok(Self { limits: read_limits(&space)?, space })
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
        let request = iommu_ioas_map {
            size: size_of::<iommu_ioas_map>() as u32,
            flags: iommufd_ioas_map_flags_IOMMU_IOAS_MAP_FIXED_IOVA
                | if access.read { iommufd_ioas_map_flags_IOMMU_IOAS_MAP_READABLE } else { 0 }
                | if access.write { iommufd_ioas_map_flags_IOMMU_IOAS_MAP_WRITEABLE } else { 0 },
            ioas_id: self.space.ioas().id(),
            user_va: memory.ptr_guard_mut().as_ptr() as u64,
            length: memory.len() as u64,
            iova: address,
            ..Default::default()
        };
        self.space.iommufd().map_iommu_ioas(&request).map_err(os_error)
    }

    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64> {
        let mut request = iommu_ioas_unmap {
            size: size_of::<iommu_ioas_unmap>() as u32,
            ioas_id: self.space.ioas().id(),
            iova: address,
            length: size,
        };
        match self.space.iommufd().unmap_iommu_ioas(&mut request).map_err(os_error) {
            Ok(()) => Ok(request.length),
            // iommufd's answer for a range without mappings.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            Err(error) => Err(error),
        }
    }

    fn clear(&mut self) -> io::Result<()> {
        // These two numbers are its word for everything.
        self.unmap(0, u64::MAX).map(drop)
    }
}
