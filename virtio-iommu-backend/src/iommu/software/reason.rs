//! Why a descriptor or a register write is kept from the NIC.

use crate::iommu::Refusal;
use crate::iommu::status::Cause;

#[derive(Debug, thiserror::Error)]
pub enum Reason {
    #[error("nothing is granted there")]
    NotGranted,
    #[error("it runs past its grant")]
    PastGrant,
    #[error("its grant is for the other direction")]
    WrongDirection,
    #[error("its grant was used already")]
    Replay,
    #[error("its grant was revoked while the NIC had it")]
    Revoked,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the ring cannot be moved, resized or rewound while it runs")]
    RingIsLive,
    #[error("the write would let the NIC overrun buffers that are posted")]
    Growth,
    #[error("the register, in BAR {0}, is not on the profile's list")]
    Closed(u8),
    #[error("its page cannot be mapped: {0}")]
    Unmappable(Refusal),
}

pub struct Rejected {
    /// The buffer's or ring's address in the guest, or the register's offset.
    pub address: u64,
    pub reason: Reason,
}

impl Reason {
    pub fn at(self, address: impl Into<u64>) -> Rejected {
        Rejected { address: address.into(), reason: self }
    }

    pub fn cause(&self) -> Cause {
        match self {
            Self::NotGranted => Cause::NotGranted,
            Self::PastGrant => Cause::PastGrant,
            Self::WrongDirection => Cause::WrongDirection,
            Self::Replay => Cause::Replay,
            Self::Revoked => Cause::Revoked,
            Self::Malformed(_) => Cause::Malformed,
            Self::RingIsLive => Cause::RingIsLive,
            Self::Growth => Cause::Growth,
            Self::Closed(_) => Cause::ClosedRegister,
            Self::Unmappable(_) => Cause::Unmappable,
        }
    }
}
