//! What each of ringfence's vhost-user servers answers in the same way.

use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};

/// cloud-hypervisor migrates no VM with a server that lacks a log of its writes.
pub const FEATURES: VhostUserVirtioFeatures =
    VhostUserVirtioFeatures::PROTOCOL_FEATURES.union(VhostUserVirtioFeatures::LOG_ALL);
pub const PROTOCOL_FEATURES: VhostUserProtocolFeatures = VhostUserProtocolFeatures::CONFIG
    .union(VhostUserProtocolFeatures::MQ)
    .union(VhostUserProtocolFeatures::LOG_SHMFD);

/// The part of a device's configuration that the VMM asks for, with zeros past its end.
pub fn config_part(config: impl IntoIterator<Item = u8>, offset: u32, size: u32) -> Vec<u8> {
    let padded = config.into_iter().chain(std::iter::repeat(0));
    padded.skip(offset as usize).take(size as usize).collect()
}
