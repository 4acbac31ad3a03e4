//! Which parts of an assigned device's BARs the guest may reach without an exit to user space.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ringfence_policies::PAGE_SIZE;
use vfio_bindings::bindings::vfio::{
    VFIO_DEVICE_IOEVENTFD_32, VFIO_REGION_INFO_FLAG_MMAP, vfio_device_ioeventfd,
};
use vfio_ioctls::{VfioDevice, VfioRegionInfoCap};
use vmm_sys_util::eventfd::EventFd;

use super::ioctl::ioctl;
use crate::pci::registers::MsixLayout;
use crate::pci::{Bar, DirectRanges, new_eventfd};

const IOEVENTFD: u32 = 16;

/// The whole pages of `ranges` that `trapped` does not touch.
fn without(ranges: Vec<Range<u64>>, trapped: &Range<u64>) -> Vec<Range<u64>> {
    let parts = ranges.into_iter().flat_map(|range| {
        [range.start..range.end.min(trapped.start), range.start.max(trapped.end)..range.end]
    });
    parts
        .map(|part| part.start.next_multiple_of(PAGE_SIZE)..part.end - part.end % PAGE_SIZE)
        .filter(|part| !part.is_empty())
        .collect()
}

fn mappable(device: &VfioDevice, region: u32) -> Vec<Range<u64>> {
    if device.get_region_flags(region) & VFIO_REGION_INFO_FLAG_MMAP == 0 {
        return Vec::new();
    }
    let sparse = device.get_region_caps(region).into_iter().find_map(|cap| match cap {
        VfioRegionInfoCap::SparseMmap(sparse) => Some(sparse.areas),
        _ => None,
    });
    let ranges = match sparse {
        Some(areas) => areas.iter().map(|area| area.offset..area.offset + area.size).collect(),
        None => std::iter::once(0..device.get_region_size(region)).collect(),
    };
    without(ranges, &(0..0))
}

/// Everything that VFIO can map, except the MSI-X structures, which the engine emulates.
pub fn bars(device: &VfioDevice, file: &Arc<File>, msix: Option<&MsixLayout>) -> Vec<Bar> {
    let bar = |index: u8| {
        let structures = msix.into_iter().flat_map(|msix| [&msix.table, &msix.pending]);
        let ranges = structures
            .filter(|(bar, _)| *bar == index)
            .fold(mappable(device, index.into()), |ranges, (_, range)| without(ranges, range));
        let offset = device.get_region_offset(index.into());
        Bar {
            index,
            size: device.get_region_size(index.into()),
            direct: (!ranges.is_empty()).then(|| DirectRanges {
                file: file.clone(),
                offset,
                ranges,
            }),
        }
    };
    (0..6).map(bar).filter(|bar| bar.size != 0).collect()
}

/// The write is to BAR 0. VFIO forgets it when the eventfd or the device is closed.
#[allow(unsafe_code)]
pub fn write_on_signal(device: &VfioDevice, offset: u32, value: u32) -> io::Result<EventFd> {
    let event = new_eventfd()?;
    let mut request = vfio_device_ioeventfd {
        argsz: size_of::<vfio_device_ioeventfd>() as u32,
        flags: VFIO_DEVICE_IOEVENTFD_32,
        offset: device.get_region_offset(0) + u64::from(offset),
        data: value.into(),
        fd: event.as_raw_fd(),
        ..Default::default()
    };
    // SAFETY: the request is IOEVENTFD's, and nothing follows it.
    unsafe { ioctl(device, IOEVENTFD, &mut request) }.map(|()| event)
}

#[test]
fn a_trapped_range_takes_its_whole_pages() {
    let ranges = without(vec![0..0x4000, 0x8000..0x9000], &(0x1800..0x2010));
    assert_eq!(ranges, [0..0x1000, 0x3000..0x4000, 0x8000..0x9000]);
}
