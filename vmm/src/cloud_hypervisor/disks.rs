//! The disks that cloud-hypervisor is given by path. They are checked as the embedded engine's are.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::ensure;
use rustix::fs::{fstatfs, fstatvfs};
use rustix::process::geteuid;
use serde_json::Value;

use super::served_disk::MAX_QUEUES;
use crate::disk_file::{DiskFile, DiskRequest, Format, Image, ImageConfig, SERIAL_SIZE, storage};
use crate::file_lock;

const FORMATS: &[Format] = &[Format::Image("qcow2"), Format::Image("vhdx"), Format::FixedVhd];
/// More than a guest can have written, or queued, between one look at the room and its pause.
const MARGIN: u64 = 256 << 20;
/// A guest that is stopping may use most of that, to write what it still has.
const LAST_MARGIN: u64 = 32 << 20;
/// On other file systems, a write to blocks that an image has may need new ones.
const WRITE_IN_PLACE: [i64; 2] = [libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC];

/// The keys that ringfence follows itself when it serves a disk, and those that cloud-hypervisor
/// still does then. A disk with any other stays that program's own.
const SERVED_KEYS: [&str; 6] = ["path", "readonly", "direct", "image_type", "serial", "sparse"];
pub const PASSED_KEYS: [&str; 6] =
    ["id", "num_queues", "queue_size", "pci_device_id", "pci_segment", "iommu"];

/// A disk for ringfence to serve.
pub struct ToServe {
    pub image: Image,
    pub queues: usize,
    pub queue_size: u16,
}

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

impl ToServe {
    /// `None` unless it is a raw disk that the guest writes and that may run out of room.
    pub fn open(config: &Value) -> anyhow::Result<Option<Self>> {
        let Some((request, _)) = request_in(config) else { return Ok(None) };
        let number =
            |key, default| config[key].as_str().map_or(Some(default), |it| it.parse().ok());
        let queues = number("num_queues", 1).filter(|it| (1..=MAX_QUEUES).contains(it));
        let queue_size = number("queue_size", 128).and_then(|it| u16::try_from(it).ok());
        let mut keys = config.as_object().into_iter().flat_map(|keys| keys.keys());
        let file = request.path.metadata()?;
        // With sparse=off, cloud-hypervisor allocates all of a file.
        let may_run_out = file.is_file() && config["sparse"] != false || storage::is_thin(&file);
        let is_fit = may_run_out
            && !request.readonly
            && keys.all(|key| SERVED_KEYS.contains(&&**key) || PASSED_KEYS.contains(&&**key))
            && (request.declared_raw || config["image_type"].is_null())
            && config["serial"].as_str().is_none_or(|serial| serial.len() <= SERIAL_SIZE);
        let (true, Some(queues), Some(queue_size)) = (is_fit, queues, queue_size) else {
            return Ok(None);
        };
        // As cloud-hypervisor names a disk, so that the guest's links to it stay.
        let default_serial = format!("{}{}{}", file.dev(), file.rdev(), file.ino());
        let image = Image::open(&ImageConfig {
            file: request,
            direct: config["direct"] == true,
            serial: config["serial"].as_str().map_or(default_serial, Into::into),
            has_small_sectors: false,
            takes_discards: config["sparse"] != false,
        })?;
        Ok(Some(Self { image, queues: queues as usize, queue_size }))
    }
}

/// The guest writes a `--pmem` file as it does a disk. Nothing is kept open.
pub fn check_pmem_is_free(config: &Value) -> anyhow::Result<()> {
    let Some(path) = config["file"].as_str().map(PathBuf::from).filter(|path| !path.is_dir())
    else {
        return Ok(());
    };
    let readonly = config["discard_writes"] == true;
    DiskRequest { path, readonly, declared_raw: true }.open(&[]).map(drop)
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
    fn lacks_room(&self, is_stopping: bool) -> std::io::Result<bool> {
        let Some((file, format)) = &self.growing else { return Ok(false) };
        let (metadata, system, kind) = (file.metadata()?, fstatvfs(file)?, fstatfs(file)?.f_type);
        let growth = match format {
            Format::Image(_) => u64::MAX,
            _ if WRITE_IN_PLACE.contains(&kind) => {
                metadata.len().saturating_sub(metadata.blocks() * 512)
            }
            _ => metadata.len(),
        };
        // btrfs counts the unused room for its metadata as free too.
        let has_reserve = kind == libc::EXT4_SUPER_MAGIC && geteuid().is_root();
        let blocks = if has_reserve { system.f_bfree } else { system.f_bavail };
        let margin = if is_stopping { LAST_MARGIN } else { MARGIN };
        let wanted = growth.min(if self.is_full { margin + margin / 2 } else { margin });
        // Some file systems report no size.
        Ok(system.f_blocks > 0 && blocks.saturating_mul(system.f_frsize) < wanted)
    }

    /// Returns whether the guest has to wait. That stays as it was if the host cannot say.
    pub fn check_room(&mut self, is_stopping: bool) -> bool {
        self.is_full = self.lacks_room(is_stopping).unwrap_or(self.is_full);
        self.is_full
    }
}
