//! The host IOMMU as a VFIO type1 container.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;

use vfio_bindings::bindings::vfio::*;
use vm_memory::VolatileSlice;

use super::deed::{Space, SpaceKind};
use super::ioctl::{INFO_SIZE, capabilities, field, ioctl, pairs_in, raw_ioctl};
use crate::host_iommu::{Access, HostIommu, HostLimits};

const SET_IOMMU: u32 = 2;
const GROUP_SET_CONTAINER: u32 = 4;
const GROUP_GET_DEVICE_FD: u32 = 6;
const GET_INFO: u32 = 12;
const MAP_DMA: u32 = 13;
const UNMAP_DMA: u32 = 14;

pub struct Type1 {
    pub(super) space: Arc<Space>,
    /// A container whose last group is closed forgets its mappings.
    group: Arc<File>,
    limits: HostLimits,
}

/// Reads a `vfio_iommu_type1_info` and its chain of capabilities.
fn parse_limits(info: &[u8]) -> Option<HostLimits> {
    let find = |wanted| capabilities(info, 16).find(|(id, _)| *id == wanted).map(|(_, at)| at);
    let usable = pairs_in(info, find(VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)?)?;
    let usable = usable.into_iter().map(|[first, last]| first..=last).collect();
    let max_mappings = field(info, find(VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL)? + 8)?;
    Some(HostLimits::new(field(info, 8)?, usable, max_mappings)).filter(|it| !it.usable.is_empty())
}

/// `max_mappings` is how many are left.
fn read_limits(container: &File) -> io::Result<HostLimits> {
    let mut info = [0u8; INFO_SIZE];
    info[..4].copy_from_slice(&(INFO_SIZE as u32).to_ne_bytes());
    // SAFETY: GET_INFO writes at most `argsz` bytes, which is the buffer's size.
    unsafe { ioctl(container, GET_INFO, &mut info) }?;
    parse_limits(&info).ok_or_else(|| {
        io::Error::other("the kernel does not report the IOMMU's limits (Linux 5.10 does)")
    })
}

impl Type1 {
    /// Puts the group in the container.
    pub(super) fn new(container: File, group: Arc<File>) -> io::Result<Self> {
        // SAFETY: the first takes a pointer to a descriptor, and the second a number.
        unsafe {
            ioctl(&*group, GROUP_SET_CONTAINER, &mut container.as_raw_fd())?;
            raw_ioctl(&container, VFIO_BASE + SET_IOMMU, VFIO_TYPE1v2_IOMMU as usize)?;
        }
        let limits = read_limits(&container)?;
        let kind = SpaceKind::Type1 { max_mappings: limits.max_mappings };
        Ok(Self { limits, space: Space::new(container.into(), kind, true), group })
    }

    /// A container that has its group already.
    pub(super) fn of(space: Arc<Space>, group: Arc<File>) -> io::Result<Self> {
        let SpaceKind::Type1 { max_mappings } = space.kind else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        Ok(Self { limits: HostLimits { max_mappings, ..read_limits(&space.file)? }, space, group })
    }

    pub(super) fn open_device(&self, address: &str) -> io::Result<File> {
        let name = CString::new(address)?;
        let name = name.as_ptr().expose_provenance();
        // SAFETY: the request takes a string, and returns a descriptor that nothing else owns.
        Ok(unsafe {
            File::from_raw_fd(raw_ioctl(&*self.group, VFIO_BASE + GROUP_GET_DEVICE_FD, name)?)
        })
    }
}

impl HostIommu for Type1 {
    fn name(&self) -> &'static str {
        "type1"
    }

    fn limits(&self) -> &HostLimits {
        &self.limits
    }

    fn map(&mut self, address: u64, memory: VolatileSlice, access: Access) -> io::Result<()> {
        let mut request = vfio_iommu_type1_dma_map {
            argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
            flags: if access.read { VFIO_DMA_MAP_FLAG_READ } else { 0 }
                | if access.write { VFIO_DMA_MAP_FLAG_WRITE } else { 0 },
            vaddr: memory.ptr_guard_mut().as_ptr() as u64,
            iova: address,
            size: memory.len() as u64,
        };
        // SAFETY: the request is MAP_DMA's. The memory is volatile, so a device may change it at
        // any time, and the kernel pins its pages, so they cannot come to hold anything else.
        unsafe { ioctl(&*self.space.file, MAP_DMA, &mut request) }
    }

    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64> {
        let mut request = vfio_iommu_type1_dma_unmap {
            argsz: size_of::<vfio_iommu_type1_dma_unmap>() as u32,
            iova: address,
            size,
            ..Default::default()
        };
        // SAFETY: the request is UNMAP_DMA's, and without flags nothing follows it.
        match unsafe { ioctl(&*self.space.file, UNMAP_DMA, &mut request) } {
            // Where iommufd provides the container, that is its answer for a range without mappings.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            result => result.map(|()| request.size),
        }
    }

    /// Linux 5.10 has no flag for all, and an unmap may find less than is there. So this ends on
    /// the kernel's own count.
    fn clear(&mut self) -> io::Result<()> {
        if !self.space.is_ours() {
            return Ok(());
        }
        let (first, last) = self.limits.span().into_inner();
        self.unmap(first, last - first + 1)?;
        match self.limits.max_mappings.abs_diff(read_limits(&self.space.file)?.max_mappings) {
            0 => Ok(()),
            left => Err(io::Error::other(format!("{left} mappings are left"))),
        }
    }
}
