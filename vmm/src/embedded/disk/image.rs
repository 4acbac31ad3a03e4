//! A raw image file, and the block requests that it serves.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use rustix::fs::{OFlags, fcntl_setfl, fstatfs};

use crate::disk_file::{DiskFile, SECTOR};
use crate::embedded::config::{ImageConfig, SERIAL_SIZE};

const ROOM_PAUSE: Duration = Duration::from_millis(200);

/// Data passes through one of these, aligned as direct I/O needs.
#[repr(align(4096))]
pub struct Chunk([u8; 128 << 10]);

impl Chunk {
    pub fn new() -> Box<Self> {
        Box::new(Self([0; 128 << 10]))
    }
}

pub struct Image {
    file: File,
    pub sectors: u64,
    pub readonly: bool,
    pub path: PathBuf,
    /// Whether a write waits for room in the host's file system.
    pub is_full: AtomicBool,
    /// The host reports only once that it has dropped writes, but no later flush makes up for them.
    has_lost_writes: AtomicBool,
    serial: Vec<u8>,
}

impl Image {
    pub fn open(config: &ImageConfig) -> anyhow::Result<Self> {
        let (DiskFile { file, size, .. }, path) =
            (config.file.open(&[])?, config.file.path.clone());
        // Through the cache, NFS says that it is full only once it has dropped the write.
        let is_on_nfs = fstatfs(&file)?.f_type == libc::NFS_SUPER_MAGIC;
        if config.direct || is_on_nfs && !config.file.readonly {
            fcntl_setfl(&file, OFlags::DIRECT)
                .with_context(|| format!("{} cannot have direct=on", path.display()))?;
        }
        let mut serial = config.serial.clone().into_bytes();
        serial.resize(SERIAL_SIZE, 0);
        let (is_full, has_lost_writes) = Default::default();
        let (sectors, readonly) = (size / SECTOR, config.file.readonly);
        Ok(Self { file, sectors, readonly, path, is_full, has_lost_writes, serial })
    }

    /// A guest's file system takes an error for lost data, so a write waits until there is room.
    fn write(&self, bytes: &[u8], offset: u64, stop: &AtomicBool) -> io::Result<()> {
        loop {
            let result = self.file.write_all_at(bytes, offset);
            let lacks_room = |error: &io::Error| {
                matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
            };
            let waits = result.as_ref().is_err_and(lacks_room) && !stop.load(Ordering::Acquire);
            self.is_full.store(waits, Ordering::Relaxed);
            if !waits {
                return result;
            }
            thread::sleep(ROOM_PAUSE);
        }
    }

    /// The offset and length of each chunk of a transfer.
    fn chunks(&self, sector: u64, length: usize) -> io::Result<impl Iterator<Item = (u64, usize)>> {
        let end = sector.checked_add(length as u64 / SECTOR);
        if length as u64 % SECTOR != 0 || end.is_none_or(|end| end > self.sectors) {
            return Err(io::Error::other("it is not whole sectors of the disk"));
        }
        let chunk =
            move |at: usize| (sector * SECTOR + at as u64, (length - at).min(size_of::<Chunk>()));
        Ok((0..length).step_by(size_of::<Chunk>()).map(chunk))
    }

    /// `input` starts with the request's header. Both sides come with their lengths.
    /// `stop` ends a wait for room.
    pub fn serve(
        &self,
        (input, input_length): (&mut impl Read, usize),
        (output, output_length): (&mut impl Write, usize),
        Chunk(buffer): &mut Chunk,
        stop: &AtomicBool,
    ) -> io::Result<()> {
        const READ: u32 = 0;
        const WRITE: u32 = 1;
        const FLUSH: u32 = 4;
        const GET_ID: u32 = 8;

        let mut header = [0; 16];
        input.read_exact(&mut header)?;
        let [kind, sector]: [u64; 2] = zerocopy::transmute!(header);
        match kind as u32 {
            READ => self.chunks(sector, output_length)?.try_for_each(|(offset, length)| {
                self.file.read_exact_at(&mut buffer[..length], offset)?;
                output.write_all(&buffer[..length])
            }),
            WRITE => self.chunks(sector, input_length - 16)?.try_for_each(|(offset, length)| {
                input.read_exact(&mut buffer[..length])?;
                self.write(&buffer[..length], offset, stop)
            }),
            FLUSH => self.flush(),
            GET_ID => output.write_all(&self.serial[..output_length.min(SERIAL_SIZE)]),
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    pub fn flush(&self) -> io::Result<()> {
        self.file
            .sync_data()
            .inspect_err(|_| self.has_lost_writes.store(true, Ordering::Relaxed))?;
        match self.has_lost_writes.load(Ordering::Relaxed) {
            true => Err(io::Error::other("the host has lost earlier writes")),
            false => Ok(()),
        }
    }
}

#[test]
fn a_write_cannot_grow_the_image() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2 * SECTOR).unwrap();
    let mut config = ImageConfig::default();
    config.file.path = file.path().into();
    let (image, stop) = (Image::open(&config).unwrap(), AtomicBool::default());
    let write = |sector: u64, length| {
        let request = [&1u64.to_le_bytes()[..], &sector.to_le_bytes(), &vec![7; length]].concat();
        image.serve(
            (&mut &request[..], request.len()),
            (&mut io::sink(), 0),
            &mut Chunk::new(),
            &stop,
        )
    };
    write(1, 512).unwrap();
    for (sector, length) in [(1, 1024), (2, 512), (u64::MAX, 512), (0, 100)] {
        assert!(write(sector, length).is_err(), "{sector} {length}");
    }
    assert_eq!(std::fs::read(file.path()).unwrap(), [[0; 512], [7; 512]].concat());
}
