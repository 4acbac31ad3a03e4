//! A raw disk that ringfence serves itself, on either engine.

mod gate;
mod image;
pub mod virtio_blk;

pub use image::{Chunk, Image, ImageConfig, SERIAL_SIZE};
