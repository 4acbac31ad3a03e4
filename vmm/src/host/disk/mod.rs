//! Opening a disk's file, on either engine, only if a guest can have it without harm.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use crate::process::{file_lock, heirlooms};

mod format;
mod stamp;
pub mod storage;

pub use stamp::{Depth, GoOn, Stamp, forget_cache};

pub use format::Format;

pub const SECTOR: u64 = 512;
/// udev, and another tenant that checks the same disk, have it for a moment.
const BUSY_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct DiskRequest {
    pub path: PathBuf,
    pub readonly: bool,
    /// The operator vouches that it is raw, whatever its first bytes are.
    pub declared_raw: bool,
    /// The guest still runs elsewhere, and has the lock there. So the disk is opened without one.
    pub is_awaited: bool,
}

/// The file is locked while this lasts. A block device that is written cannot be mounted either.
pub struct DiskFile {
    pub file: File,
    pub size: u64,
    pub format: Format,
}

pub fn is_same_file(metadata: &Metadata, path: &Path) -> bool {
    path.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (metadata.dev(), metadata.ino()))
}

fn is_read_only(block_device: &Path) -> bool {
    fs::read_to_string(block_device.join("ro")).is_ok_and(|text| text.trim() == "1")
}

/// A loop device over this file that one of the two would write. The kernel takes no lock for it.
fn rival_loop_device(metadata: &Metadata, readonly: bool) -> Option<String> {
    let is_rival = |device: &fs::DirEntry| {
        let backing = fs::read_to_string(device.path().join("loop/backing_file"));
        backing.is_ok_and(|path| is_same_file(metadata, path.trim_end_matches('\n').as_ref()))
            && !(readonly && is_read_only(&device.path()))
    };
    let device = fs::read_dir("/sys/block").ok()?.flatten().find(is_rival)?;
    Some(device.file_name().to_string_lossy().into())
}

/// Only readers can share a disk, within one tenant too.
pub fn check_each_is_given_once(disks: &[DiskRequest]) -> anyhow::Result<()> {
    let identity = |disk: &DiskRequest| {
        let file = disk.path.metadata().ok()?;
        Some(if file.is_file() { (file.dev(), Some(file.ino())) } else { (file.rdev(), None) })
    };
    let mut seen = HashMap::new();
    for (disk, identity) in disks.iter().filter_map(|disk| Some((disk, identity(disk)?))) {
        ensure!(
            seen.insert(identity, disk.readonly).is_none_or(|readonly| readonly && disk.readonly),
            "{} is given twice; keep one, or make both readonly=on",
            disk.path.display()
        );
    }
    Ok(())
}

impl DiskRequest {
    fn open_and_lock(&self, metadata: &Metadata) -> io::Result<File> {
        let open = |flags| {
            File::options().read(true).write(!self.readonly).custom_flags(flags).open(&self.path)
        };
        let is_device = metadata.file_type().is_block_device();
        // With this flag, a device is busy while the host has it or a part of it mounted.
        let exclusive = if is_device { libc::O_EXCL } else { 0 };
        if !self.readonly && self.is_awaited {
            return open(exclusive);
        } else if !self.readonly {
            return open(exclusive).and_then(|file| file_lock::for_writing(&file).map(|()| file));
        }
        if is_device && !is_read_only(&storage::in_sysfs(metadata)) {
            // Only for a moment, so that readers can share it.
            open(exclusive)?;
        }
        open(0).and_then(|file| file_lock::for_reading(&file).map(|()| file))
    }

    fn metadata(&self) -> anyhow::Result<Metadata> {
        let path = self.path.display();
        let metadata = self.path.metadata().with_context(|| format!("cannot open {path}"))?;
        ensure!(
            metadata.is_file() || metadata.file_type().is_block_device(),
            "{path} is neither a file nor a block device; give one of them"
        );
        Ok(metadata)
    }

    fn claim(&self) -> anyhow::Result<File> {
        let (path, start, metadata) = (self.path.display(), Instant::now(), self.metadata()?);
        if let Some(device) = rival_loop_device(&metadata, self.readonly) {
            bail!("{path} is in use by the host, as /dev/{device}; unmount and detach that first");
        }
        loop {
            let error = match self.open_and_lock(&metadata) {
                Ok(file) => return Ok(file),
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::ResourceBusy | ErrorKind::WouldBlock
                    if start.elapsed() < BUSY_PATIENCE =>
                {
                    std::thread::sleep(BUSY_PATIENCE / 10);
                }
                ErrorKind::ResourceBusy => bail!(
                    "{path} is in use: the host has it mounted or in a volume, or another tenant has it; free it first"
                ),
                ErrorKind::WouldBlock => bail!(
                    "{path} is in use; give each guest its own image, or all of them readonly=on"
                ),
                _ => return Err(error).with_context(|| format!("cannot open and lock {path}")),
            }
        }
    }

    /// `formats` are those that the engine reads, apart from raw.
    pub fn open(&self, formats: &[Format]) -> anyhow::Result<DiskFile> {
        let Some(file) = heirlooms::take(&heirlooms::name_of(&self.path)) else {
            return self.inspect(self.claim()?, formats);
        };
        // The inherited file may take only aligned reads.
        Ok(DiskFile { file, ..self.look_at(formats)? })
    }

    /// Refuses what [`Self::open`] would, whoever has the disk at the moment. It claims nothing.
    pub fn check(&self, formats: &[Format]) -> anyhow::Result<Format> {
        Ok(self.look_at(formats)?.format)
    }

    fn look_at(&self, formats: &[Format]) -> anyhow::Result<DiskFile> {
        self.metadata()?;
        let file = File::open(&self.path)
            .with_context(|| format!("cannot open {}", self.path.display()))?;
        self.inspect(file, formats)
    }

    fn inspect(&self, file: File, formats: &[Format]) -> anyhow::Result<DiskFile> {
        let path = self.path.display().to_string();
        let unreadable = || format!("cannot read {path} as a disk");
        let size = (&file).seek(SeekFrom::End(0)).with_context(unreadable)?;
        let format = match self.declared_raw {
            true => Format::Raw,
            false => Format::of(&file, size).with_context(unreadable)?,
        };
        match format {
            Format::Raw => ensure!(size % SECTOR == 0, "{path} {}", format.describe(&path)),
            _ => ensure!(
                formats.contains(&format),
                "{path} {}, or say image_type=raw if it only looks so",
                format.describe(&path)
            ),
        }
        Ok(DiskFile { file, size, format })
    }
}
