//! Which parts of an assigned device's BARs the guest may reach without an exit to user space.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use ringfence_policies::PAGE_SIZE;
use rustix::event::{EventfdFlags, eventfd};
use vfio_bindings::bindings::vfio::{VFIO_DEVICE_IOEVENTFD_32, vfio_device_ioeventfd};

use super::device_file::DeviceFile;
use super::ioctl::ioctl;
use crate::pci::registers::MsixLayout;
use crate::pci::{Bar, DirectRanges};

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

/// Everything that VFIO can map, except the MSI-X structures, which the engine emulates.
pub fn bars(device: &DeviceFile, msix: Option<&MsixLayout>) -> Vec<Bar> {
    let bar = |index: u8| {
        let region = &device.regions[usize::from(index)];
        let structures = msix.into_iter().flat_map(|msix| [&msix.table, &msix.pending]);
        let ranges = structures
            .filter(|(bar, _)| *bar == index)
            .fold(without(region.mappable.clone(), &(0..0)), |ranges, (_, range)| {
                without(ranges, range)
            });
        let direct = DirectRanges { file: device.file.clone(), offset: region.offset, ranges };
        Bar { index, size: region.size, direct: Some(direct).filter(|it| !it.ranges.is_empty()) }
    };
    (0..6).map(bar).filter(|bar| bar.size != 0).collect()
}

/// The write is to BAR 0. VFIO forgets it when the eventfd or the device is closed.
#[allow(unsafe_code)]
pub fn write_on_signal(device: &DeviceFile, offset: u32, value: u32) -> io::Result<OwnedFd> {
    let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let mut request = vfio_device_ioeventfd {
        argsz: size_of::<vfio_device_ioeventfd>() as u32,
        flags: VFIO_DEVICE_IOEVENTFD_32,
        offset: device.regions[0].offset + u64::from(offset),
        data: value.into(),
        fd: event.as_raw_fd(),
        ..Default::default()
    };
    // SAFETY: the request is IOEVENTFD's, and nothing follows it.
    unsafe { ioctl(&*device.file, IOEVENTFD, &mut request) }.map(|()| event)
}

#[test]
fn a_trapped_range_takes_its_whole_pages() {
    let ranges = without(vec![0..0x4000, 0x8000..0x9000], &(0x1800..0x2010));
    assert_eq!(ranges, [0..0x1000, 0x3000..0x4000, 0x8000..0x9000]);
}
