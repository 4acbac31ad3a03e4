//! One file for each policy, and the parts that some of them play.

use crate::Definition;

macro_rules! policies {
    ($($file:ident,)*) => {
        $(mod $file;)*

        /// Every policy.
        pub static POLICIES: &[&Definition] = &[$(&$file::POLICY),*];
    };
}

policies! {
    direct_map,
    single_use,
    shared,
    persistent,
    software,
    bounce,
    recycle,
}

/// For a tenant whose policy nobody has named.
pub(crate) use bounce::POLICY as DEFAULT;
/// What any driver of virtio-iommu does.
pub(crate) use single_use::POLICY as VIRTIO_SPEC;
