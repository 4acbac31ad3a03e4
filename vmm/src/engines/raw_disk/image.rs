//! A raw disk that ringfence serves itself. A write that finds no room on the host waits for it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl, fstatfs};

use super::gate::Gate;
use crate::config::DiskSpec;
use crate::host::disk::storage::{self, BlockSizes};
use crate::host::disk::{DiskFile, DiskRequest};
use crate::process::heirlooms;

const ROOM_PAUSE: Duration = Duration::from_millis(200);
/// The length of a virtio disk's serial number.
pub const SERIAL_SIZE: usize = 20;

#[derive(Debug, Default)]
pub struct ImageConfig {
    pub file: DiskRequest,
    pub direct: bool,
    pub serial: String,
    /// The guest sees sectors of 512 bytes, whatever the host's device has.
    pub has_small_sectors: bool,
    /// The guest may give ranges back, and clear them without sending zeros.
    pub takes_discards: bool,
}

impl ImageConfig {
    /// Returns `None` for a disk that a vhost-user server has.
    pub fn of(disk: &DiskSpec) -> Option<Self> {
        Some(Self {
            file: disk.file()?,
            direct: disk.direct,
            serial: disk.serial.clone().unwrap_or_default(),
            has_small_sectors: disk.has_small_sectors,
            takes_discards: false,
        })
    }
}

/// Data passes through one of these, aligned as direct I/O needs.
#[repr(align(4096))]
pub struct Chunk(pub(super) [u8; 128 << 10]);

impl Chunk {
    pub fn new() -> Box<Self> {
        Box::new(Self([0; 128 << 10]))
    }
}

pub struct Image {
    pub(super) file: File,
    pub(super) size: u64,
    pub(super) blocks: BlockSizes,
    pub(super) readonly: bool,
    pub(super) takes_discards: bool,
    pub(super) serial: Vec<u8>,
    pub path: PathBuf,
    pub gate: Gate,
    /// The writes that wait for room on the host.
    waiting: AtomicU32,
    written: AtomicU64,
    /// The host reports only once that it has dropped writes, but no later flush makes up for them.
    has_lost_writes: AtomicBool,
}

impl Image {
    pub fn open(config: &ImageConfig) -> anyhow::Result<Self> {
        let DiskFile { file, size, .. } = config.file.open(&[])?;
        let DiskRequest { path, readonly, .. } = &config.file;
        heirlooms::keep(&heirlooms::name_of(path), &file)?;
        // Through the cache, these say that they are full only once they have dropped the write.
        let reports_late =
            fstatfs(&file)?.f_type == libc::NFS_SUPER_MAGIC || storage::is_thin(&file.metadata()?);
        let is_direct = config.direct || reports_late && !readonly && !config.has_small_sectors;
        let blocks = match config.has_small_sectors {
            true => BlockSizes::SMALL,
            false => {
                BlockSizes::of(&file, is_direct).with_context(|| path.display().to_string())?
            }
        };
        if is_direct {
            fcntl_setfl(&file, OFlags::DIRECT)
                .with_context(|| format!("{} cannot have direct=on", path.display()))?;
        }
        let mut serial = config.serial.clone().into_bytes();
        serial.resize(SERIAL_SIZE, 0);
        let (waiting, written, has_lost_writes) = Default::default();
        Ok(Self {
            file,
            size,
            blocks,
            readonly: *readonly,
            takes_discards: config.takes_discards && !readonly,
            serial,
            path: path.clone(),
            gate: Gate::new(config.file.is_awaited),
            waiting,
            written,
            has_lost_writes,
        })
    }

    pub fn is_full(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    pub fn bytes_written(&self) -> u64 {
        self.written.load(Ordering::Relaxed)
    }

    /// A guest's file system takes an error for lost data, so a write waits until there is room.
    pub(super) fn write(&self, bytes: &[u8], offset: u64, stop: &AtomicBool) -> io::Result<()> {
        let must_wait = |result: &io::Result<()>| {
            let kind = result.as_ref().map_err(io::Error::kind);
            matches!(kind, Err(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
                && !stop.load(Ordering::Acquire)
        };
        self.written.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let mut result = self.file.write_all_at(bytes, offset);
        if must_wait(&result) {
            self.waiting.fetch_add(1, Ordering::Relaxed);
            while must_wait(&result) {
                thread::sleep(ROOM_PAUSE);
                result = self.file.write_all_at(bytes, offset);
            }
            self.waiting.fetch_sub(1, Ordering::Relaxed);
        }
        result
    }

    /// The range then reads as zeros, and takes no room. Not all storage can do that.
    pub(super) fn punch_hole(&self, offset: u64, length: u64) -> io::Result<()> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(&self.file, hole, offset, length)?)
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        self.file
            .sync_data()
            .inspect_err(|_| self.has_lost_writes.store(true, Ordering::Relaxed))?;
        match self.has_lost_writes.load(Ordering::Relaxed) {
            true => Err(io::Error::other("the host has lost earlier writes")),
            false => Ok(()),
        }
    }
}
