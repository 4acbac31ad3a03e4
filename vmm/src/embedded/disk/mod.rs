//! virtio-blk disks.

use std::sync::Arc;

use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::VirtioDevice;

use super::config::DiskSource;

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod image;
mod raw;
mod vhost_user;

const DEVICE_ID: u16 = 2;
/// Other mass storage.
const CLASS: u32 = 0x01_80_00;
const QUEUE_SIZE: u16 = 128;
const CONFIG_SIZE: usize = 60;

pub fn open(source: &DiskSource, ram: &GuestRam) -> anyhow::Result<Arc<dyn VirtioDevice>> {
    Ok(match source {
        DiskSource::Image(config) => Arc::new(raw::RawDisk::new(image::Image::open(config)?, ram)),
        DiskSource::VhostUser(socket) => Arc::new(vhost_user::VhostUserDisk::connect(socket, ram)?),
    })
}
