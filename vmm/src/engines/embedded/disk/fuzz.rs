//! Any bytes as the RAM that holds a disk's queue.

use std::os::fd::AsRawFd;

use ringfence_backend::ram::GuestRam;
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use crate::engines::raw_disk::virtio_blk::Session;
use crate::engines::raw_disk::{Chunk, Image, ImageConfig};
use crate::host::disk::{DiskRequest, SECTOR};

const RAM: usize = 64 << 10;
const DISK: u64 = 16 * SECTOR;

pub fn disk(bytes: &[u8]) {
    let Some((flags, bytes)) = bytes.split_first() else { return };
    let file = std::fs::File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(DISK).unwrap();
    let (path, readonly) = (format!("/proc/self/fd/{}", file.as_raw_fd()), flags & 1 != 0);
    let file = DiskRequest { path: path.clone().into(), readonly, ..Default::default() };
    let config = ImageConfig { file, takes_discards: flags & 4 == 0, ..Default::default() };
    let image = Image::open(&config).unwrap();
    let ram = GuestRam::from_ranges(&[(GuestAddress(0), RAM)]).unwrap();
    ram.write_slice(&bytes[..bytes.len().min(RAM)], GuestAddress(0)).unwrap();

    let mut queue = Queue::new(4).unwrap();
    queue.set_avail_ring_address(Some(64), None);
    queue.set_used_ring_address(Some(80), None);
    queue.set_ready(true);
    let features = if flags & 2 != 0 { 0 } else { image.features() };
    let session = Session { ram: &ram, features, stop: &false.into() };
    for chain in std::iter::from_fn(|| queue.pop_descriptor_chain(&ram)).take(8) {
        image.answer(chain, &mut Chunk::new(), session);
    }
    let contents = std::fs::read(path).unwrap();
    assert!(contents.len() as u64 == DISK && (!readonly || contents.iter().all(|byte| *byte == 0)));
}
