//! The disks that cloud-hypervisor is given by path. They are checked as the embedded engine's are.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use rustix::fs::{fstatfs, fstatvfs};
use rustix::process::geteuid;

use super::served_disk::MAX_QUEUES;
use crate::config::{DiskSpec, TenantSpec};
use crate::engines::raw_disk::{Image, ImageConfig, SERIAL_SIZE};
use crate::host::disk::{DiskFile, DiskRequest, Format, storage};
use crate::process::{file_lock, heirlooms};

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
    /// The file and the format of an image that the guest writes.
    growing: Option<(File, Format)>,
    /// While this lasts, the host cannot mount the block device.
    _claim: Option<File>,
}

/// Returns the disk's file and whether its type is missing, or `None` if a vhost-user server has it.
fn request_in(disk: &DiskSpec) -> Option<(DiskRequest, bool)> {
    Some((disk.file()?, disk.image_type.is_none()))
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
    /// Returns `None` unless it is a raw disk that the guest writes and that may run out of room.
    pub fn open(disk: &DiskSpec) -> anyhow::Result<Option<Self>> {
        let Some(mut config) = ImageConfig::of(disk) else { return Ok(None) };
        let number =
            |key, default| disk.written.text(key).map_or(Some(default), |it| it.parse().ok());
        let queues = number("num_queues", 1).filter(|it| (1..=MAX_QUEUES).contains(it));
        let queue_size = number("queue_size", 128).and_then(|it| u16::try_from(it).ok());
        let file = config.file.path.metadata()?;
        // With sparse=off, cloud-hypervisor allocates all of a file.
        let may_run_out = file.is_file() && disk.sparse || storage::is_thin(&file);
        let is_fit = may_run_out
            && !disk.readonly
            && disk.written.refuse_other_keys(&[SERVED_KEYS, PASSED_KEYS].concat()).is_ok()
            && (config.file.declared_raw || disk.image_type.is_none())
            && config.serial.len() <= SERIAL_SIZE;
        let (true, Some(queues), Some(queue_size)) = (is_fit, queues, queue_size) else {
            return Ok(None);
        };
        // cloud-hypervisor names a disk so by default, and the guest's links to it have to stay.
        config.serial =
            disk.serial.clone().unwrap_or(format!("{}{}{}", file.dev(), file.rdev(), file.ino()));
        config.takes_discards = disk.sparse;
        Ok(Some(Self { image: Image::open(&config)?, queues: queues as usize, queue_size }))
    }
}

/// The guest writes a `--pmem` file as it does a disk. Nothing is kept open.
pub fn check_pmem_is_free(spec: &TenantSpec) -> anyhow::Result<()> {
    for pmem in spec.engine_flags.values("--pmem") {
        if let Some(path) = pmem.text("file").map(PathBuf::from).filter(|path| !path.is_dir()) {
            let request = DiskRequest {
                path,
                readonly: pmem.is_on("discard_writes"),
                declared_raw: true,
                is_awaited: false,
            };
            request.open(&[]).context("--pmem")?;
        }
    }
    Ok(())
}

impl Disk {
    /// Refuses what [`Self::open`] would, whoever has the disk at the moment.
    pub fn check(disk: &DiskSpec) -> anyhow::Result<()> {
        let Some((request, needs_type)) = request_in(disk) else { return Ok(()) };
        check_type(&request, needs_type, request.check(FORMATS)?)
    }

    pub fn open(disk: &DiskSpec) -> anyhow::Result<Option<Self>> {
        let Some((request, needs_type)) = request_in(disk) else { return Ok(None) };
        let DiskFile { file, format, .. } = request.open(FORMATS)?;
        check_type(&request, needs_type, format)?;
        // cloud-hypervisor takes its own.
        file_lock::release(&file)?;
        let (growing, _claim) = match file.metadata()?.is_file() {
            true => ((!request.readonly).then_some((file, format)), None),
            // Under another's claim, the kernel fails a discard of what is still in its cache.
            false => (None, disk.direct.then_some(file)),
        };
        _claim
            .iter()
            .try_for_each(|file| heirlooms::keep(&heirlooms::name_of(&request.path), file))?;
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
