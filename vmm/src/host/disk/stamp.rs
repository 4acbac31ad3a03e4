//! What tells whether a disk has changed.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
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
}

/// It is aligned as direct I/O needs.
#[repr(align(4096))]
struct Piece([u8; 128 << 10]);

impl Stamp {
    /// A large device takes long, so the work ends as soon as `go_on` fails.
    pub fn of(disk: &File, go_on: GoOn) -> anyhow::Result<Self> {
        let metadata = disk.metadata()?;
        if metadata.is_file() {
            return Ok(Self::File(metadata.len(), metadata.mtime(), metadata.mtime_nsec()));
        }
        let (size, mut piece, mut hash) =
            (seek(disk, SeekFrom::End(0))?, Box::new(Piece([0; 128 << 10])), Xxh3::new());
        for offset in (0..size).step_by(piece.0.len()) {
            go_on()?;
            let length = (size - offset).min(piece.0.len() as u64) as usize;
            disk.read_exact_at(&mut piece.0[..length], offset)?;
            hash.update(&piece.0[..length]);
        }
        Ok(Self::Contents(hash.digest()))
    }

    pub fn at(path: &Path, go_on: GoOn) -> anyhow::Result<Self> {
        Self::of(&File::open(path)?, go_on)
    }
}
