//! Writes that KVM has noted in its ring of coalesced MMIO, in place of an exit to user space.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use kvm_bindings::{
    KVM_COALESCED_MMIO_PAGE_OFFSET, kvm_coalesced_mmio as Entry, kvm_coalesced_mmio_ring as Head,
};
use kvm_ioctls::VcpuFd;
use parking_lot::Mutex;
use vm_memory::{
    Bytes, FileOffset, MmapRegion, VolatileMemory, VolatileMemoryError, VolatileSlice,
};

use super::bus::Bus;

const PAGE: usize = 4096;
const ENTRIES: u32 = ((PAGE - size_of::<Head>()) / size_of::<Entry>()) as u32;
/// Linux's drivers ring for every 16 receive buffers, and give a NIC at least 48. So it always has
/// some left, and its next interrupt delivers the backlog.
const MOST_WAITING: u32 = 2;

#[derive(Default)]
pub struct Backlog(Mutex<Option<Ring>>);

struct Ring {
    page: MmapRegion,
    next: u32,
}

/// Nothing is delivered after this is dropped.
pub struct OpenBacklog(Arc<Backlog>);

impl Backlog {
    /// A machine has one ring, which any of its vCPUs can map.
    #[allow(unsafe_code)]
    pub fn open(self: &Arc<Self>, vcpu: &VcpuFd) -> io::Result<OpenBacklog> {
        // SAFETY: the vCPU owns the descriptor, and outlives the borrow.
        let file =
            File::from(unsafe { BorrowedFd::borrow_raw(vcpu.as_raw_fd()) }.try_clone_to_owned()?);
        let place = FileOffset::new(file, u64::from(KVM_COALESCED_MMIO_PAGE_OFFSET) * PAGE as u64);
        let page = MmapRegion::from_file(place, PAGE).map_err(io::Error::other)?;
        make_room(&page.as_volatile_slice(), 0).map_err(io::Error::other)?;
        *self.0.lock() = Some(Ring { page, next: 0 });
        Ok(OpenBacklog(self.clone()))
    }

    /// When it returns, every write that the guest has finished is with its device.
    pub fn deliver(&self, bus: &Bus) {
        if let Some(Ring { page, next }) = &mut *self.0.lock() {
            // Every index is taken modulo the ring, which lies within the page.
            let _ =
                drain(&page.as_volatile_slice(), next, |address, data| bus.write(address, data));
        }
    }
}

impl Drop for OpenBacklog {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}

/// KVM takes the ring for full one entry short of `first`, and then exits.
fn make_room(page: &VolatileSlice, next: u32) -> Result<(), VolatileMemoryError> {
    let first = (next + MOST_WAITING + 1) % ENTRIES;
    // KVM overlooks a `first` of 0 before Linux 6.12.
    page.store(if first == 0 { ENTRIES - 1 } else { first }, offset_of!(Head, first), Release)
}

/// Draining ends however fast the guest writes, because room is made only afterwards.
fn drain(
    page: &VolatileSlice,
    next: &mut u32,
    mut write: impl FnMut(u64, &[u8]),
) -> Result<(), VolatileMemoryError> {
    let last = page.load::<u32>(offset_of!(Head, last), Acquire)? % ENTRIES;
    if *next == last {
        return Ok(());
    }
    while *next != last {
        let entry = size_of::<Head>() + *next as usize * size_of::<Entry>();
        let length: u32 = page.load(entry + offset_of!(Entry, len), Acquire)?;
        let data: u64 = page.load(entry + offset_of!(Entry, data), Acquire)?;
        let address = page.load(entry + offset_of!(Entry, phys_addr), Acquire)?;
        write(address, &data.to_le_bytes()[..length.min(8) as usize]);
        *next = (*next + 1) % ENTRIES;
    }
    make_room(page, last)
}

#[test]
fn at_most_two_writes_wait_and_arrive_in_order_all_around_the_ring() {
    let page = MmapRegion::<()>::new(PAGE).unwrap();
    let (page, mut next) = (page.as_volatile_slice(), 0);
    let as_older_kvm_does = |address: u64| {
        let [first, last]: [u32; 2] = page.read_obj(0).unwrap();
        let has_room = first.wrapping_sub(last + 1) % ENTRIES != 0;
        if has_room {
            page.write_obj([address, 4, !address], 8 + 24 * last as usize).unwrap();
            page.write_obj((last + 1) % ENTRIES, 4).unwrap();
        }
        has_room
    };
    make_room(&page, 0).unwrap();
    for round in 0..2 * u64::from(ENTRIES) {
        let noted: Vec<_> = (round..).take_while(|address| as_older_kvm_does(*address)).collect();
        let mut delivered = Vec::new();
        let check = |address: u64, data: &[u8]| {
            assert_eq!(data, (!address as u32).to_le_bytes());
            delivered.push(address);
        };
        drain(&page, &mut next, check).unwrap();
        assert!(matches!(noted.len(), 1 | 2) && noted == delivered, "{noted:?} {delivered:?}");
    }
}
