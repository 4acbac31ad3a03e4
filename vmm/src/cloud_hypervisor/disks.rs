//! The disks that cloud-hypervisor has by path. They are checked as the embedded engine's are.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::ensure;
use rustix::fs::{fstatfs, fstatvfs};
use rustix::process::geteuid;
use serde_json::Value;

use crate::disk_file::{DiskFile, DiskRequest, Format};
use crate::file_lock;

const FORMATS: &[Format] = &[Format::Image("qcow2"), Format::Image("vhdx"), Format::FixedVhd];
/// More than a guest can have written, or queued, between one look at the room and its pause.
const MARGIN: u64 = 256 << 20;
/// On other file systems, a write to blocks that an image has may need new ones.
const WRITE_IN_PLACE: [i64; 2] = [libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC];

pub struct Disk {
    pub path: PathBuf,
    /// cloud-hypervisor fails the writes to sector 0 of a raw image that it was not told is one.
    pub needs_type: bool,
    pub is_full: bool,
    /// Of an image that the guest writes.
    growing: Option<(File, Format)>,
    /// While this lasts, the host cannot mount the block device.
    _claim: Option<File>,
}

/// From a `DiskConfig`, with whether that lacks its type. `None` for one that a vhost-user server has.
fn request_in(config: &Value) -> Option<(DiskRequest, bool)> {
    let path = config["path"].as_str().filter(|_| config["vhost_user"] != true)?.into();
    let declared = config["image_type"].as_str().unwrap_or("unknown").to_lowercase();
    let (readonly, declared_raw) = (config["readonly"] == true, declared == "raw");
    Some((DiskRequest { path, readonly, declared_raw }, declared == "unknown"))
}

fn check_type(request: &DiskRequest, needs_type: bool, format: Format) -> anyhow::Result<()> {
    let path = request.path.display().to_string();
    ensure!(
        !needs_type || format == Format::Raw,
        "{path} {}, or give its image_type, because a guest can make a raw disk look so",
        format.describe(&path)
    );
    Ok(())
}

impl Disk {
    /// As [`Self::open`], whoever has the disk at the moment.
    pub fn check(config: &Value) -> anyhow::Result<()> {
        let Some((request, needs_type)) = request_in(config) else { return Ok(()) };
        check_type(&request, needs_type, request.check(FORMATS)?)
    }

    pub fn open(config: &Value) -> anyhow::Result<Option<Self>> {
        let Some((request, needs_type)) = request_in(config) else { return Ok(None) };
        let DiskFile { file, format, .. } = request.open(FORMATS)?;
        check_type(&request, needs_type, format)?;
        // cloud-hypervisor takes its own.
        file_lock::release(&file)?;
        let (growing, _claim) = match file.metadata()?.is_file() {
            true => ((!request.readonly).then_some((file, format)), None),
            // Under another's claim, the kernel fails a discard of what is still in its cache.
            false => (None, (config["direct"] == true).then_some(file)),
        };
        Ok(Some(Self { path: request.path, needs_type, is_full: false, growing, _claim }))
    }

    /// Once it is full it needs half as much again, so that the guest does not flap.
    fn lacks_room(&self) -> std::io::Result<bool> {
        let Some((file, format)) = &self.growing else { return Ok(false) };
        let (metadata, system) = (file.metadata()?, fstatvfs(file)?);
        let growth = match format {
            Format::Image(_) => u64::MAX,
            _ if WRITE_IN_PLACE.contains(&fstatfs(file)?.f_type) => {
                metadata.len().saturating_sub(metadata.blocks() * 512)
            }
            _ => metadata.len(),
        };
        let blocks = if geteuid().is_root() { system.f_bfree } else { system.f_bavail };
        let wanted = growth.min(if self.is_full { MARGIN + MARGIN / 2 } else { MARGIN });
        // Some file systems report no size.
        Ok(system.f_blocks > 0 && blocks.saturating_mul(system.f_frsize) < wanted)
    }

    /// Returns whether the guest has to wait. That stays as it was if the host cannot say.
    pub fn check_room(&mut self) -> bool {
        self.is_full = self.lacks_room().unwrap_or(self.is_full);
        self.is_full
    }
}
