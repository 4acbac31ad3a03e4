//! An image as a virtio block device: its features, its configuration and its requests.

use std::error::Error;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;

use ringfence_backend::guest_warn;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::F_VERSION_1;
use ringfence_backend::written;
use virtio_bindings::virtio_blk::*;
use virtio_queue::{DescriptorChain, Queue, QueueT};

use super::{Chunk, Image, SERIAL_SIZE};
use crate::host::disk::{SECTOR, storage};

pub const CONFIG_SIZE: usize = 60;

const HEADER_SIZE: usize = 16;
/// The most bytes in one discard, or in one request for zeros.
const MAX_RANGE: u64 = 1 << 30;

/// What a request is served with.
#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub ram: &'a GuestRam,
    /// The features that the driver has accepted.
    pub features: u64,
    /// Setting this ends a wait for room.
    pub stop: &'a AtomicBool,
}

/// A sector and another number, as a request's header and its range both start.
fn read_pair(input: &mut impl Read) -> io::Result<[u64; 2]> {
    let mut bytes = [0; HEADER_SIZE];
    input.read_exact(&mut bytes).map(|()| zerocopy::transmute!(bytes))
}

impl Image {
    pub fn features(&self) -> u64 {
        let offered = [
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_FLUSH, true),
            (VIRTIO_BLK_F_BLK_SIZE, true),
            (VIRTIO_BLK_F_TOPOLOGY, true),
            (VIRTIO_BLK_F_RO, self.readonly),
            (VIRTIO_BLK_F_DISCARD, self.takes_discards),
            (VIRTIO_BLK_F_WRITE_ZEROES, self.takes_discards),
        ];
        offered.into_iter().fold(F_VERSION_1, |all, (bit, is_on)| all | u64::from(is_on) << bit)
    }

    pub fn config(&self, queue_size: u16) -> Vec<u8> {
        let mut config = vec![0; CONFIG_SIZE];
        let mut set = |offset: usize, value: u64, size: usize| {
            config[offset..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
        };
        let (logical, physical) = (self.blocks.logical, self.blocks.physical);
        set(0, self.size / SECTOR, 8);
        // The header and the status take a descriptor each.
        set(12, queue_size.saturating_sub(2).into(), 4);
        set(20, logical.into(), 4);
        set(24, (physical / logical).checked_ilog2().unwrap_or(0).into(), 1);
        // Discards and then zeros each have two fields: the most sectors, and the most ranges of a request.
        for offset in [36, 48] {
            set(offset, MAX_RANGE / SECTOR, 4);
            set(offset + 4, 1, 4);
        }
        set(44, u64::from(logical) / SECTOR, 4);
        config
    }

    /// The offset and length of each chunk of a transfer.
    fn chunks(&self, sector: u64, length: usize) -> io::Result<impl Iterator<Item = (u64, usize)>> {
        let end = sector.checked_add(length as u64 / SECTOR);
        if !(length as u64).is_multiple_of(SECTOR) || end.is_none_or(|end| end > self.size / SECTOR)
        {
            return Err(io::Error::other("it is not whole sectors of the disk"));
        }
        let chunk =
            move |at: usize| (sector * SECTOR + at as u64, (length - at).min(size_of::<Chunk>()));
        Ok((0..length).step_by(size_of::<Chunk>()).map(chunk))
    }

    /// Zeros go into a hole where they can, so that one request cannot take gigabytes of the host's room.
    fn clear(
        &self,
        kind: u32,
        input: &mut impl Read,
        Chunk(buffer): &mut Chunk,
        stop: &AtomicBool,
    ) -> io::Result<()> {
        let [sector, sectors_and_flags] = read_pair(input)?;
        let length = u64::from(sectors_and_flags as u32) * SECTOR;
        if length > MAX_RANGE {
            return Err(io::Error::other("its range is too long"));
        }
        let mut chunks = self.chunks(sector, length as usize)?;
        if kind == VIRTIO_BLK_T_DISCARD {
            // A discard is only a hint.
            let _ = storage::discard(&self.file, sector * SECTOR, length)
                .or_else(|_| self.punch_hole(sector * SECTOR, length));
            return Ok(());
        }
        self.punch_hole(sector * SECTOR, length).or_else(|_| {
            buffer.fill(0);
            chunks.try_for_each(|(offset, length)| self.write(&buffer[..length], offset, stop))
        })
    }

    /// `input` starts with the request's header. Both sides come with their lengths.
    fn serve(
        &self,
        (input, input_length): (&mut impl Read, usize),
        (output, output_length): (&mut impl Write, usize),
        chunk: &mut Chunk,
        stop: &AtomicBool,
    ) -> io::Result<()> {
        let [kind, sector] = read_pair(input)?;
        match kind as u32 {
            VIRTIO_BLK_T_IN => {
                self.chunks(sector, output_length)?.try_for_each(|(offset, length)| {
                    self.file.read_exact_at(&mut chunk.0[..length], offset)?;
                    output.write_all(&chunk.0[..length])
                })
            }
            VIRTIO_BLK_T_OUT => {
                self.chunks(sector, input_length - HEADER_SIZE)?.try_for_each(|(offset, length)| {
                    input.read_exact(&mut chunk.0[..length])?;
                    self.write(&chunk.0[..length], offset, stop)
                })
            }
            VIRTIO_BLK_T_FLUSH => self.flush(),
            VIRTIO_BLK_T_GET_ID => output.write_all(&self.serial[..output_length.min(SERIAL_SIZE)]),
            kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES) if self.takes_discards => {
                self.clear(kind, input, chunk, stop)
            }
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    fn try_answer(
        &self,
        chain: DescriptorChain<&GuestRam>,
        chunk: &mut Chunk,
        Session { ram, features, stop }: Session,
    ) -> Result<u32, Box<dyn Error>> {
        let (mut input, mut output) = (chain.clone().reader(ram)?, chain.writer(ram)?);
        let room = output.available_bytes().checked_sub(1).ok_or("it has no status byte")?;
        let (mut status, length) = (output.split_at(room)?, input.available_bytes());
        let mut result = self.serve((&mut input, length), (&mut output, room), chunk, stop);
        // A driver that cannot ask for a flush gets one with every write.
        if features & 1 << VIRTIO_BLK_F_FLUSH == 0 && room == 0 {
            result = result.and_then(|()| self.flush());
        }
        status.write_all(&[match result {
            Ok(()) => 0,
            Err(error) if error.kind() == ErrorKind::Unsupported => 2,
            Err(error) => {
                guest_warn!("a disk request of the guest failed: {error}");
                1
            }
        }])?;
        Ok(output.bytes_written() as u32 + 1)
    }

    /// Returns the bytes that it has written to the guest.
    pub fn answer(
        &self,
        chain: DescriptorChain<&GuestRam>,
        chunk: &mut Chunk,
        session: Session,
    ) -> u32 {
        let bytes = self.try_answer(chain.clone(), chunk, session).unwrap_or_else(|error| {
            guest_warn!("dropped a disk request of the guest: {error}");
            0
        });
        if written::is_logged() {
            // A hostile guest can have changed the chain by now, and harms only itself.
            chain.writable().for_each(|part| written::note(part.addr().0, part.len().into()));
        }
        bytes
    }
}

/// Gives an answered request back to the guest.
pub fn give_back(
    queue: &mut Queue,
    ram: &GuestRam,
    head: u16,
    bytes: u32,
) -> Result<(), virtio_queue::Error> {
    let result = queue.add_used(ram, head, bytes);
    // The ring has two words ahead of its entries, and one after them.
    written::note(queue.used_ring(), 6 + 8 * u64::from(queue.size()));
    result
}

#[test]
fn no_request_grows_the_image_and_zeros_take_no_room() {
    use std::os::unix::fs::MetadataExt;

    const SECTORS: u64 = 1 << 12;
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(SECTORS * SECTOR).unwrap();
    let mut config = super::ImageConfig { takes_discards: true, ..Default::default() };
    config.file.path = file.path().into();
    let (image, stop) = (Image::open(&config).unwrap(), AtomicBool::default());
    let send = |kind: u32, sector: u64, rest: &[u8]| {
        let request = [&u64::from(kind).to_le_bytes()[..], &sector.to_le_bytes(), rest].concat();
        let input = (&mut &request[..], request.len());
        image.serve(input, (&mut io::sink(), 0), &mut Chunk::new(), &stop)
    };
    let clear =
        |range: [u64; 2]| send(VIRTIO_BLK_T_WRITE_ZEROES, 0, &range.map(u64::to_le_bytes).concat());
    send(VIRTIO_BLK_T_OUT, 0, &[7; 1024]).unwrap();
    for (sector, length) in [(SECTORS - 1, 1024), (SECTORS, 512), (u64::MAX, 512), (0, 100)] {
        assert!(send(VIRTIO_BLK_T_OUT, sector, &vec![7; length]).is_err(), "{sector} {length}");
    }
    assert!(clear([1, SECTORS]).is_err());
    clear([1, SECTORS - 1]).unwrap();
    let mut expected = vec![0; (SECTORS * SECTOR) as usize];
    expected[..512].fill(7);
    assert!(std::fs::read(file.path()).unwrap() == expected);
    assert!(file.as_file().metadata().unwrap().blocks() < SECTORS / 2);
}
