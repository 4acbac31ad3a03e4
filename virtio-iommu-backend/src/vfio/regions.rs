//! Which parts of an assigned device's BARs the guest may reach directly.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use ringfence_policies::PAGE_SIZE;
use vfio_bindings::bindings::vfio::VFIO_REGION_INFO_FLAG_MMAP;
use vfio_ioctls::{VfioDevice, VfioRegionInfoCap};

use crate::pci::registers::MsixLayout;
use crate::pci::{Bar, DirectRanges};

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

#[test]
fn a_trapped_range_takes_its_whole_pages() {
    let ranges = without(vec![0..0x4000, 0x8000..0x9000], &(0x1800..0x2010));
    assert_eq!(ranges, [0..0x1000, 0x3000..0x4000, 0x8000..0x9000]);
}
