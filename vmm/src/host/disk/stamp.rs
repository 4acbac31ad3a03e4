//! What tells whether a disk has changed, and whether two hosts see the same one.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Advice, SeekFrom, fadvise, seek};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

pub type GoOn<'a> = &'a dyn Fn() -> anyhow::Result<()>;

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stamp {
    /// Its size, and the seconds and nanoseconds of its last write.
    File(u64, i64, i64),
    /// A block device has no such time, so this is a hash of all that it holds.
    Contents(u64),
    /// A block device's size, and a hash of its first piece.
    Head(u64, u64),
}

/// How much of a block device a stamp covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Whole,
    /// Enough to tell it from another device, for a guest whose disk nobody else has had meanwhile.
    Head,
}

/// It is aligned as direct I/O needs.
#[repr(align(4096))]
struct Piece([u8; 128 << 10]);

/// Nothing tells this host's cache of a block device that another host has written to the device.
pub fn forget_cache(disk: &File) -> io::Result<()> {
    if disk.metadata()?.is_file() { Ok(()) } else { Ok(fadvise(disk, 0, None, Advice::DontNeed)?) }
}

impl Stamp {
    /// A large device takes long, so the work ends as soon as `go_on` fails.
    pub fn of(disk: &File, depth: Depth, go_on: GoOn) -> anyhow::Result<Self> {
        let metadata = disk.metadata()?;
        if metadata.is_file() {
            return Ok(Self::File(metadata.len(), metadata.mtime(), metadata.mtime_nsec()));
        }
        let (size, mut piece, mut hash) =
            (seek(disk, SeekFrom::End(0))?, Box::new(Piece([0; 128 << 10])), Xxh3::new());
        let pieces = if depth == Depth::Whole { usize::MAX } else { 1 };
        for offset in (0..size).step_by(piece.0.len()).take(pieces) {
            go_on()?;
            let length = (size - offset).min(piece.0.len() as u64) as usize;
            disk.read_exact_at(&mut piece.0[..length], offset)?;
            hash.update(&piece.0[..length]);
        }
        Ok(match depth {
            Depth::Whole => Self::Contents(hash.digest()),
            Depth::Head => Self::Head(size, hash.digest()),
        })
    }

    /// Whether this can be the disk that had the earlier stamp, if a guest has gone on writing to it.
    pub fn may_follow(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (
                Self::File(size, seconds, nanoseconds),
                Self::File(old_size, old_seconds, old_nanoseconds),
            ) => size == old_size && (seconds, nanoseconds) >= (old_seconds, old_nanoseconds),
            (Self::Head(size, _), Self::Head(old_size, _)) => size == old_size,
            _ => false,
        }
    }
}
