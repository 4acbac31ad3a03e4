//! What the host's storage under a disk is like.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use rustix::fs::{AtFlags, StatxFlags, ioctl_blkpbszget, ioctl_blksszget, major, minor, statx};

use super::SECTOR;

pub const BLKDISCARD: libc::c_ulong = 0x1277;

#[derive(Clone, Copy)]
pub struct BlockSizes {
    pub logical: u32,
    pub physical: u32,
}

impl BlockSizes {
    pub const SMALL: Self = Self { logical: SECTOR as u32, physical: SECTOR as u32 };

    /// A file has a block size only where it is read and written without the cache.
    pub fn of(file: &File, is_direct: bool) -> anyhow::Result<Self> {
        if file.metadata()?.is_file() {
            let details = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
            let alignment = details.map_or(0, |it| it.stx_dio_offset_align);
            let size = Self::SMALL.logical.max(if is_direct { alignment } else { 0 });
            return Ok(Self { logical: size, physical: size });
        }
        let sizes = Self { logical: ioctl_blksszget(file)?, physical: ioctl_blkpbszget(file)? };
        let mut second_sector = [0; 8];
        let has_small_table =
            file.read_exact_at(&mut second_sector, SECTOR).is_ok() && second_sector == *b"EFI PART";
        ensure!(
            u64::from(sizes.logical) == SECTOR || !has_small_table,
            "it has sectors of {} bytes, but a partition table for 512; give sector_size=512",
            sizes.logical
        );
        Ok(sizes)
    }
}

pub fn in_sysfs(device: &Metadata) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device.rdev()), minor(device.rdev())).into()
}

fn is_thin_at(link: &Path) -> bool {
    let mut device = link.canonicalize().unwrap_or_default();
    if device.join("partition").exists() {
        device.pop();
    }
    let is_called = |path: &Path, starts: &[&str]| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        starts.iter().any(|start| name.starts_with(start))
    };
    // Only root can ask the device mapper for a volume's kind. A thin one lies on its pool's device.
    let mut below = fs::read_dir(device.join("slaves")).into_iter().flatten().flatten();
    is_called(&device, &["zd", "loop", "rbd", "nbd"])
        || below.any(|it| is_called(&it.path(), &["dm-"]) || is_thin_at(&it.path()))
}

/// Whether it is a block device that may have less room than its size, as a thin volume or a zvol has.
pub fn is_thin(metadata: &Metadata) -> bool {
    metadata.file_type().is_block_device() && is_thin_at(&in_sysfs(metadata))
}

/// Discards a range of a block device. The range may read as anything afterwards.
#[allow(unsafe_code)]
pub fn discard(device: &File, offset: u64, length: u64) -> io::Result<()> {
    // SAFETY: the request reads two numbers of 64 bits.
    match unsafe { libc::ioctl(device.as_raw_fd(), BLKDISCARD, &[offset, length]) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
