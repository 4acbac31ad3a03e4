//! The disks that cloud-hypervisor has by path. They are checked as the embedded engine's are.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::fstatvfs;
use rustix::process::geteuid;
use serde_json::Value;

use crate::disk_file::{DiskFile, DiskRequest, Format};
use crate::file_lock;

const FORMATS: &[Format] = &[Format::Image("qcow2"), Format::Image("vhdx"), Format::FixedVhd];
/// More than a guest can have written, or queued, between one look at the room and its pause.
const MARGIN: u64 = 256 << 20;

/// While this lasts, the host cannot mount a block device that the guest writes.
pub struct Disk {
    pub path: PathBuf,
    /// cloud-hypervisor fails the writes to sector 0 of a raw image that it was not told is one.
    pub needs_type: bool,
    pub is_full: bool,
    file: File,
    format: Format,
    is_written_file: bool,
}

impl Disk {
    /// From a `DiskConfig`. `None` for one that a vhost-user server has.
    pub fn open(config: &Value) -> anyhow::Result<Option<Self>> {
        let Some(path) = config["path"].as_str().filter(|_| config["vhost_user"] != true) else {
            return Ok(None);
        };
        let declared = config["image_type"].as_str().unwrap_or("unknown").to_lowercase();
        let (readonly, declared_raw) = (config["readonly"] == true, declared == "raw");
        let request = DiskRequest { path: path.into(), readonly, declared_raw };
        let DiskFile { file, format, .. } = request.open(FORMATS)?;
        // cloud-hypervisor takes its own.
        file_lock::release(&file)?;
        Ok(Some(Self {
            path: request.path,
            needs_type: declared == "unknown" && format == Format::Raw,
            is_full: false,
            is_written_file: !readonly && file.metadata()?.is_file(),
            file,
            format,
        }))
    }

    /// Once it is full it needs half as much again, so that the guest does not flap.
    fn lacks_room(&self) -> std::io::Result<bool> {
        let (metadata, system) = (self.file.metadata()?, fstatvfs(&self.file)?);
        let growth = match self.format {
            Format::Image(_) => u64::MAX,
            _ => metadata.len().saturating_sub(metadata.blocks() * 512),
        };
        let blocks = if geteuid().is_root() { system.f_bfree } else { system.f_bavail };
        let wanted = growth.min(if self.is_full { MARGIN + MARGIN / 2 } else { MARGIN });
        // Some file systems report no size.
        Ok(system.f_blocks > 0 && blocks.saturating_mul(system.f_frsize) < wanted)
    }

    /// Returns whether the guest has to wait. That stays as it was if the host cannot say.
    pub fn check_room(&mut self) -> bool {
        self.is_full = self.is_written_file && self.lacks_room().unwrap_or(self.is_full);
        self.is_full
    }
}
