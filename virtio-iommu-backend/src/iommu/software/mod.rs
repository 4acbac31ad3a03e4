//! The `software` policy. A register write passes through these files in order: `nic` (the
//! allow-list), `ring` (the shadow), `posted` (one descriptor), `grants` (the guest's word), and
//! `pages` (the host IOMMU).

mod grants;
mod loans;
mod nic;
mod nics;
mod pages;
mod posted;
mod queue;
mod reason;
mod ring;

pub use loans::{Lendable, Lender};
pub use nic::Nic;
pub use nics::Nics;
