//! One file for each policy.

use crate::Definition;

mod bounce;
mod direct_map;
mod persistent;
mod shared;
mod single_use;
mod software;

pub(crate) use bounce::POLICY as DEFAULT;
pub(crate) use shared::POLICY as SHARED;
pub(crate) use single_use::POLICY as VIRTIO_SPEC;

/// Every policy.
pub static POLICIES: &[&Definition] = &[
    &direct_map::POLICY,
    &single_use::POLICY,
    &shared::POLICY,
    &persistent::POLICY,
    &software::POLICY,
    &bounce::POLICY,
];
