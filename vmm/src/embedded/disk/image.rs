//! A raw image file, and the block requests that it serves.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use anyhow::{Context, bail, ensure};
use rustix::fs::{FlockOperation, flock};

use crate::embedded::config::ImageConfig;

pub const SECTOR: u64 = 512;
const SERIAL_SIZE: usize = 20;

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
    serial: Vec<u8>,
}

impl Image {
    pub fn open(config: &ImageConfig) -> anyhow::Result<Self> {
        let path = config.path.display();
        // Without O_NONBLOCK, opening a pipe would wait for its writer.
        let flags = libc::O_NONBLOCK | if config.direct { libc::O_DIRECT } else { 0 };
        let mut options = OpenOptions::new();
        options.read(true).write(!config.readonly).custom_flags(flags);
        let file = options.open(&config.path).with_context(|| format!("cannot open {path}"))?;
        let lock = match config.readonly {
            true => FlockOperation::NonBlockingLockShared,
            false => FlockOperation::NonBlockingLockExclusive,
        };
        match flock(&file, lock) {
            Err(rustix::io::Errno::WOULDBLOCK) => {
                bail!(
                    "{path} is in use; give each tenant its own image, or all of them readonly=on"
                )
            }
            Err(error) => log::warn!("{path} cannot be locked against other tenants: {error}"),
            Ok(()) => {}
        }

        let unreadable = || format!("cannot read {path} as a disk");
        let mut head = Chunk::new();
        file.read_at(&mut head.0[..4096], 0).with_context(unreadable)?;
        ensure!(
            config.declared_raw || !(head.0.starts_with(b"QFI\xfb") || head.0.starts_with(b"vhdx")),
            "{path} is not a raw image, which the embedded engine needs; use --engine cloud-hypervisor, or say image_type=raw"
        );
        let sectors = (&file).seek(SeekFrom::End(0)).with_context(unreadable)? / SECTOR;
        let mut serial = config.serial.clone().into_bytes();
        serial.resize(SERIAL_SIZE, 0);
        Ok(Self { file, sectors, readonly: config.readonly, serial })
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
    pub fn serve(
        &self,
        (input, input_length): (&mut impl Read, usize),
        (output, output_length): (&mut impl Write, usize),
        Chunk(buffer): &mut Chunk,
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
                self.file.write_all_at(&buffer[..length], offset)
            }),
            FLUSH => self.flush(),
            GET_ID => output.write_all(&self.serial[..output_length.min(SERIAL_SIZE)]),
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    pub fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

#[test]
fn a_write_cannot_grow_the_image() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2 * SECTOR).unwrap();
    let image =
        Image::open(&ImageConfig { path: file.path().into(), ..Default::default() }).unwrap();
    let write = |sector: u64, length| {
        let request = [&1u64.to_le_bytes()[..], &sector.to_le_bytes(), &vec![7; length]].concat();
        image.serve((&mut &request[..], request.len()), (&mut io::sink(), 0), &mut Chunk::new())
    };
    write(1, 512).unwrap();
    for (sector, length) in [(1, 1024), (2, 512), (u64::MAX, 512), (0, 100)] {
        assert!(write(sector, length).is_err(), "{sector} {length}");
    }
    assert_eq!(std::fs::read(file.path()).unwrap(), [[0; 512], [7; 512]].concat());
}
