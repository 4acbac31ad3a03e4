//! What a group's devices may reach. It changes in one place, [`Group::enter`](super::Group::enter).

use crate::iommu::status::Dma;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Blocked,
    /// At its physical addresses.
    AllRam,
    /// What the guest has mapped in this domain.
    Mapped(u32),
    /// What descriptors name of this domain's grants.
    Checked(u32),
}

impl Mode {
    pub fn dma(self) -> Dma {
        match self {
            Self::Blocked => Dma::Blocked,
            Self::AllRam => Dma::AllRam,
            Self::Mapped(_) | Self::Checked(_) => Dma::Translated,
        }
    }
}
