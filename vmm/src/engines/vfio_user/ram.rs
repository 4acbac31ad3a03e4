//! The guest's RAM, as another VMM lends it. Each function's connection announces all of it, and
//! a region stays while any of them holds it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::Iommu;
use ringfence_backend::ram::GuestRam;
use ringfence_policies::PAGE_SIZE;
use rustix::mm::{Advice, madvise};
use vm_memory::bitmap::Bitmap;
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap, MmapRegion,
};

const MAX_REGIONS: usize = 512;

/// After a reboot the same addresses are other memory, so the file is part of a region's identity.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    address: u64,
    size: u64,
    /// The file's device and inode, and the offset in it.
    source: [u64; 3],
}

impl Identity {
    fn overlaps(&self, address: u64, size: u64) -> bool {
        self.address < address.saturating_add(size) && address < self.address + self.size
    }
}

struct Region {
    identity: Identity,
    mapping: Arc<GuestRegionMmap>,
    holders: usize,
}

pub struct SharedRam {
    iommu: Arc<Iommu>,
    regions: Mutex<Vec<Region>>,
}

pub struct Lease {
    ram: Arc<SharedRam>,
    identity: Identity,
}

/// Call it for each mapping of a guest's RAM, which no core dump may have. A page that we are the
/// first to touch should also be as large as the VMM would have made it.
#[allow(unsafe_code)]
fn advise<B: Bitmap>(mapping: &MmapRegion<B>) {
    for hint in [Advice::LinuxHugepage, Advice::LinuxDontDump] {
        // SAFETY: the range is one mapping of ours, and the advice does not change its contents.
        let _ = unsafe { madvise(mapping.as_ptr().cast(), mapping.size(), hint) };
    }
}

/// Maps the RAM that a vhost-user server was given once more, without that server's log of writes.
pub fn map_again<B: Bitmap>(ram: &GuestMemoryMmap<B>) -> anyhow::Result<GuestRam> {
    let again = |region: &GuestRegionMmap<B>| {
        advise(region);
        let place = region.file_offset().context("it has no file")?;
        map(place.file().try_clone()?, place.start(), region.start_addr().0, region.len())
    };
    Ok(GuestRam::from_regions(ram.iter().map(again).collect::<Result<_, _>>()?)?)
}

fn map(file: File, offset: u64, address: u64, size: u64) -> anyhow::Result<GuestRegionMmap> {
    // This reserves huge pages, which the VMM need not have done. Else another tenant could take them.
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED);
    let mapping =
        MmapRegion::build(Some(FileOffset::new(file, offset)), size as usize, access, flags)
            .context("cannot map it; if it has huge pages, the host's pool may be too small")?;
    advise(&mapping);
    GuestRegionMmap::new(mapping, GuestAddress(address)).context("its addresses overflow")
}

impl SharedRam {
    pub fn new(iommu: Arc<Iommu>) -> Arc<Self> {
        Arc::new(Self { iommu, regions: Mutex::default() })
    }

    pub fn lease_all(self: &Arc<Self>) -> Vec<Lease> {
        let lease = |region: &mut Region| {
            region.holders += 1;
            Lease { ram: self.clone(), identity: region.identity }
        };
        self.regions.lock().iter_mut().map(lease).collect()
    }

    /// Each region's file, with the guest's address of the region.
    pub fn files(&self) -> io::Result<Vec<(u64, File)>> {
        let file = |Region { identity, mapping, .. }: &Region| {
            Some(mapping.file_offset()?.file().try_clone().map(|file| (identity.address, file)))
        };
        self.regions.lock().iter().filter_map(file).collect()
    }

    /// Not from the regions, whose lock is held while new RAM is pinned.
    pub fn bytes(&self) -> u64 {
        self.iommu.ram_bytes()
    }

    pub fn lease(
        self: &Arc<Self>,
        file: File,
        offset: u64,
        address: u64,
        size: u64,
    ) -> anyhow::Result<Lease> {
        let metadata = file.metadata()?;
        ensure!((offset | address | size).is_multiple_of(PAGE_SIZE), "it is not whole pages");
        let in_file = offset.checked_add(size).is_some_and(|end| end <= metadata.len());
        ensure!(in_file, "it is not within its file");
        let identity = Identity { address, size, source: [metadata.dev(), metadata.ino(), offset] };

        let mut regions = self.regions.lock();
        if let Some(region) = regions.iter_mut().find(|region| region.identity == identity) {
            region.holders += 1;
            return Ok(Lease { ram: self.clone(), identity });
        }
        ensure!(regions.len() < MAX_REGIONS, "the guest has over {MAX_REGIONS} regions");
        let mapping = Arc::new(map(file, offset, address, size)?);
        // The last boot's RAM, if one of its connections has not ended yet.
        self.keep(&mut regions, |region| !region.identity.overlaps(address, size));
        regions.push(Region { identity, mapping, holders: 1 });
        regions.sort_by_key(|region| region.identity.address);
        self.publish(&regions);
        Ok(Lease { ram: self.clone(), identity })
    }

    fn keep(&self, regions: &mut Vec<Region>, wanted: impl Fn(&Region) -> bool) {
        if !regions.iter().all(&wanted) {
            regions.retain(wanted);
            self.publish(regions);
        }
    }

    fn publish(&self, regions: &[Region]) {
        let mappings = regions.iter().map(|region| region.mapping.clone()).collect();
        // The regions are in order and apart, so only an empty list is refused.
        let ram = GuestRam::from_arc_regions(mappings).unwrap_or_default();
        if let Err(refusal) = self.iommu.set_ram(ram) {
            guest_warn!("DMA is blocked, because the guest's RAM cannot be mapped: {refusal}");
        }
    }
}

impl Lease {
    pub fn overlaps(&self, address: u64, size: u64) -> bool {
        self.identity.overlaps(address, size)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut regions = self.ram.regions.lock();
        if let Some(region) = regions.iter_mut().find(|region| region.identity == self.identity) {
            region.holders -= 1;
        }
        self.ram.keep(&mut regions, |region| region.holders > 0);
    }
}

#[test]
fn a_region_stays_while_it_is_held_and_yields_to_the_next_boots() {
    let ram = SharedRam::new(Iommu::new(Default::default()).into());
    let [old, new] = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let lease = |file: &File, pages| {
        file.set_len(2 * PAGE_SIZE).unwrap();
        ram.lease(file.try_clone().unwrap(), 0, 0, pages * PAGE_SIZE)
    };
    assert!(lease(&old, 3).is_err());
    let (first, second) = (lease(&old, 2).unwrap(), lease(&old, 2).unwrap());
    drop(first);
    assert_eq!(ram.bytes(), 2 * PAGE_SIZE);
    let next = lease(&new, 1).unwrap();
    drop(second);
    assert_eq!(ram.bytes(), PAGE_SIZE);
    drop(next);
    assert_eq!(ram.bytes(), 0);
}
