//! The host IOMMU as a VFIO type1 container. `vfio-ioctls` maps everything writable, so the
//! ioctls are made here.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use vfio_bindings::bindings::vfio::*;
use vfio_ioctls::VfioContainer;
use vm_memory::VolatileSlice;
use zerocopy::FromBytes;

use super::ioctl::ioctl;
use crate::host_iommu::{Access, HostIommu, HostLimits};

const GET_INFO: u32 = 12;
const MAP_DMA: u32 = 13;
const UNMAP_DMA: u32 = 14;

pub struct Type1 {
    container: Arc<VfioContainer>,
    limits: HostLimits,
}

fn field<T: FromBytes>(info: &[u8], offset: usize) -> Option<T> {
    T::read_from_prefix(info.get(offset..)?).ok().map(|(value, _)| value)
}

/// Reads a `vfio_iommu_type1_info` and its chain of capabilities.
fn parse_limits(info: &[u8]) -> Option<HostLimits> {
    let (mut usable, mut max_mappings) = (Vec::new(), None);
    let mut at = field::<u32>(info, 16)? as usize;
    while at != 0 {
        let count = field::<u32>(info, at + 8)?;
        match field::<u16>(info, at)?.into() {
            VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE => {
                for index in 0..count as usize {
                    let [first, last] = field::<[u64; 2]>(info, at + 16 + 16 * index)?;
                    usable.push(first..=last);
                }
            }
            VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL => max_mappings = Some(count),
            _ => {}
        }
        at = field::<u32>(info, at + 4)? as usize;
    }
    Some(HostLimits::new(field(info, 8)?, usable, max_mappings?)).filter(|it| !it.usable.is_empty())
}

/// `max_mappings` is how many are left.
fn read_limits(container: &VfioContainer) -> io::Result<HostLimits> {
    let mut info = [0u8; 4096];
    info[..4].copy_from_slice(&4096u32.to_ne_bytes());
    // SAFETY: GET_INFO writes at most `argsz` bytes, which is the buffer's size.
    unsafe { ioctl(container, GET_INFO, &mut info) }?;
    parse_limits(&info).ok_or_else(|| {
        io::Error::other("the kernel does not report the IOMMU's limits (Linux 5.10 does)")
    })
}

impl Type1 {
    /// The container must hold its group already.
    pub(super) fn new(container: Arc<VfioContainer>) -> io::Result<Self> {
        Ok(Self { limits: read_limits(&container)?, container })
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
        unsafe { ioctl(&*self.container, MAP_DMA, &mut request) }
    }

    fn unmap(&mut self, address: u64, size: u64) -> io::Result<u64> {
        let mut request = vfio_iommu_type1_dma_unmap {
            argsz: size_of::<vfio_iommu_type1_dma_unmap>() as u32,
            iova: address,
            size,
            ..Default::default()
        };
        // SAFETY: the request is UNMAP_DMA's, and without flags nothing follows it.
        unsafe { ioctl(&*self.container, UNMAP_DMA, &mut request) }?;
        Ok(request.size)
    }

    /// Linux 5.10 has no flag for all, and an unmap may find less than is there. So this ends on
    /// the kernel's own count.
    fn clear(&mut self) -> io::Result<()> {
        let (first, last) = self.limits.span().into_inner();
        self.unmap(first, last - first + 1)?;
        match self.limits.max_mappings.abs_diff(read_limits(&self.container)?.max_mappings) {
            0 => Ok(()),
            left => Err(io::Error::other(format!("{left} mappings are left"))),
        }
    }
}
