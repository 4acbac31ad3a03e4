//! Whether the host has the memory to pin RAM that it does not back yet. The kernel would not refuse
//! such a pin, but kill a process for it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ringfence_policies::options::format_size;

use super::Refusal;
use crate::backing;
use crate::ram::GuestRam;

/// For the tenant's process itself.
const MARGIN: u64 = 32 << 20;
/// The CPU's, KVM's and the IOMMU's page tables take up to this share of what they map.
const TABLE_SHARE: u64 = 128;

/// Memory that the tenant can get without any swapping.
pub struct Spare {
    pub bytes: u64,
    /// Whose it is, such as "the host".
    pub of: String,
}

pub type SpareMemory = Arc<dyn Fn() -> io::Result<Spare> + Send + Sync>;

pub fn check_for(spare: &SpareMemory, wanted: u64, purpose: &str) -> Result<(), String> {
    if wanted == 0 {
        return Ok(());
    }
    let unknown = |error| format!("cannot tell whether there is memory {purpose}: {error}");
    let (needed, Spare { bytes, of }) =
        (wanted + wanted / TABLE_SHARE + MARGIN, spare().map_err(unknown)?);
    if needed <= bytes {
        return Ok(());
    }
    let [needed, left] = [needed.next_multiple_of(1 << 20), bytes >> 20 << 20].map(format_size);
    Err(format!("{purpose} takes {needed} more of memory, and {of} has {left} left; make room"))
}

pub fn check_room(
    spare: Option<&SpareMemory>,
    ram: &GuestRam,
    range: Range<u64>,
) -> Result<(), Refusal> {
    let Some(spare) = spare else { return Ok(()) };
    let unknown = |error| format!("cannot tell whether there is memory to pin all RAM: {error}");
    let check = |absent| {
        check_for(spare, absent, "to pin all RAM").map_err(|why| why + ", or choose another policy")
    };
    backing::absent_bytes(ram, range).map_err(unknown).and_then(check).map_err(Refusal::NoMemory)
}
