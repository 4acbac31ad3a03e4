//! virtio-blk disks.

use std::sync::Arc;

use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::VirtioDevice;

use super::config::DiskSource;
use crate::engines::raw_disk::Image;

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod raw;
mod vhost_user;

const DEVICE_ID: u16 = 2;
/// Other mass storage.
const CLASS: u32 = 0x01_80_00;
const QUEUE_SIZE: u16 = 128;

/// An image is also added to `images`.
pub fn open(
    source: &DiskSource,
    ram: &GuestRam,
    images: &mut Vec<Arc<Image>>,
    is_restored: bool,
) -> anyhow::Result<Arc<dyn VirtioDevice>> {
    Ok(match source {
        DiskSource::Image(config) => {
            let image = Arc::new(Image::open(config)?);
            images.push(image.clone());
            Arc::new(raw::RawDisk::new(image, ram, is_restored))
        }
        DiskSource::VhostUser(socket) => Arc::new(vhost_user::VhostUserDisk::connect(socket, ram)?),
    })
}
