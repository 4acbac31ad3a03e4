//! Why a request fails, and the status that the guest gets for it.

use std::io;

use ringfence_policies::PinLimit;
use ringfence_policies::options::format_size;

use super::wire;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("{0}")]
    Unsupported(&'static str),
    /// The tenant cannot have a policy.
    #[error("{0}")]
    Unfit(String),
    #[error("that switch is not on offer")]
    NoSwitch,
    #[error("there is no endpoint {0:#x}")]
    NoEndpoint(u32),
    #[error("there is no domain {0}")]
    NoDomain(u32),
    #[error("{first:#x}..={last:#x} {problem}")]
    Range { first: u64, last: u64, problem: &'static str },
    #[error("the host's {0} mappings are used up; raise vfio_iommu_type1.dma_entry_limit")]
    MappingLimit(u32),
    #[error("the tenant may pin no more than {}; raise {}", format_size(.0.bytes), .0.by)]
    PinLimit(PinLimit),
    #[error("a group's mappings, or a batch's, may add up to no more than {}", format_size(*.0))]
    SpaceLimit(u64),
    #[error(
        "a group's addresses are so scattered that their page tables have reached the limit; only a restart of the tenant frees those"
    )]
    TableLimit,
    #[error("{0}")]
    NoMemory(String),
    #[error("the host refused to free the guest's pages: {0}")]
    Discard(io::Error),
    #[error("the host refused a map: {0}")]
    Host(io::Error),
    #[error("DMA is halted until the guest resets its IOMMU: {0}")]
    Halted(String),
}

impl Refusal {
    pub(super) fn status(&self) -> u8 {
        match self {
            Self::Invalid(_) => wire::S_INVAL,
            Self::Unsupported(_) | Self::Unfit(_) => wire::S_UNSUPP,
            Self::NoEndpoint(_) | Self::NoDomain(_) | Self::NoSwitch => wire::S_NOENT,
            Self::Range { .. } => wire::S_RANGE,
            Self::MappingLimit(_)
            | Self::PinLimit(_)
            | Self::SpaceLimit(_)
            | Self::TableLimit
            | Self::NoMemory(_) => wire::S_NOMEM,
            Self::Host(error) => match error.kind() {
                io::ErrorKind::OutOfMemory | io::ErrorKind::StorageFull => wire::S_NOMEM,
                _ => wire::S_DEVERR,
            },
            Self::Halted(_) | Self::Discard(_) => wire::S_DEVERR,
        }
    }
}
