//! Decodes the host's own copy of a request, which the guest can no longer change.

use std::ops::Range;

use ringfence_policies::PAGE_SIZE;
use zerocopy::FromBytes;

use super::groups::Driver;
use super::mapping::Mapping;
use super::{Refusal, probe, wire};
use crate::host_iommu::Access;

/// The longest request: a full batch.
pub const MAX_SIZE: usize = size_of::<wire::Batch>() + wire::BATCH_MAX * size_of::<wire::Op>();

pub enum Request<'a> {
    Attach { domain: u32, endpoint: u32, bypass: bool },
    Detach { domain: u32, endpoint: u32 },
    Map { domain: u32, mapping: Mapping },
    Unmap { domain: u32, first: u64, last: u64 },
    Probe { endpoint: u32 },
    Hello(wire::Hello),
    Holdings(wire::Holdings),
    Driver { endpoint: u32, driver: Option<Driver> },
    Switch(wire::Switch),
    Sleep { domain: u32, from_address: u64 },
    Batch { domain: u32, ops: &'a [wire::Op] },
    Counters { cpu: u32, phys: u64, size: usize },
    Memory { word: wire::Memory, given_up: Vec<Range<u64>> },
}

pub fn has(features: u64, bit: u32) -> bool {
    features >> bit & 1 == 1
}

/// What precedes the tail in this type's reply. `None` if the type is unknown or not negotiated.
pub fn reply_size(request_type: u8, features: u64) -> Option<usize> {
    let (feature, size) = match request_type {
        wire::T_ATTACH | wire::T_DETACH => return Some(0),
        wire::T_MAP | wire::T_UNMAP => (wire::F_MAP_UNMAP, 0),
        wire::T_PROBE => (wire::F_PROBE, probe::SIZE),
        wire::T_HELLO | wire::T_SWITCH => (wire::F_EXTENSION, size_of::<wire::Policy>()),
        wire::T_BATCH => (wire::F_EXTENSION, size_of::<wire::BatchReply>()),
        wire::T_SLEEP => (
            wire::F_EXTENSION,
            size_of::<wire::SleepReply>() + wire::SLEEP_OPS * size_of::<wire::Op>(),
        ),
        wire::T_MEMORY => (wire::F_EXTENSION, size_of::<wire::MemoryReply>()),
        wire::T_COUNTERS | wire::T_HOLDINGS | wire::T_DRIVER => (wire::F_EXTENSION, 0),
        _ => return None,
    };
    has(features, feature).then_some(size)
}

/// The later fields of a request that has grown count as zeros.
fn padded<T>(bytes: &[u8], least: usize) -> Result<Vec<u8>, Refusal> {
    require(bytes.len() >= least, "the request is too short")?;
    Ok([bytes, &vec![0; size_of::<T>()]].concat())
}

fn read<T: FromBytes>(bytes: &[u8]) -> Result<T, Refusal> {
    let value = T::read_from_prefix(bytes).map(|(value, _)| value);
    value.map_err(|_| Refusal::Invalid("the request is too short"))
}

/// Reads up to the first zero. The bytes are the guest's, so nothing but printable ASCII passes.
pub fn text(bytes: &[u8]) -> String {
    let printable = |&byte: &u8| if (b' '..=b'~').contains(&byte) { byte.into() } else { '?' };
    bytes.iter().take_while(|&&byte| byte != 0).map(printable).collect()
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Invalid(otherwise)) }
}

fn access(flags: u32) -> Result<Access, Refusal> {
    require(flags & !(wire::MAP_F_READ | wire::MAP_F_WRITE) == 0, "a map has an unknown flag")?;
    Ok(Access { read: flags & wire::MAP_F_READ != 0, write: flags & wire::MAP_F_WRITE != 0 })
}

/// An operation's first and last address.
pub fn op_range(op: &wire::Op) -> Result<(u64, u64), Refusal> {
    let last = (u64::from(op.pages) << wire::PAGE_SHIFT).checked_sub(1);
    let last = last.and_then(|last| op.address.checked_add(last));
    Ok((op.address, last.ok_or(Refusal::Invalid("an operation's range is empty or wraps"))?))
}

/// The frontend's `kmalloc` allocator scatters its addresses from here on.
const STRAY_ADDRESSES: u64 = 1 << 40;

pub fn op_mapping(op: &wire::Op) -> Result<Mapping, Refusal> {
    let (first, last) = op_range(op)?;
    let mapping = Mapping::new(first, last, op.phys, access(op.access.into())?);
    Ok(Mapping { may_stray: first >= STRAY_ADDRESSES, ..mapping })
}

/// The reverse of [`op_mapping`].
pub fn map_op(&Mapping { first, last, phys, access, .. }: &Mapping) -> wire::Op {
    let flag = |is_set, flag| if is_set { flag as u8 } else { 0 };
    wire::Op {
        r#type: wire::OP_MAP,
        access: flag(access.read, wire::MAP_F_READ) | flag(access.write, wire::MAP_F_WRITE),
        pages: (((last - first) >> wire::PAGE_SHIFT) + 1) as u32,
        address: first,
        phys,
        ..Default::default()
    }
}

fn given_up(
    &wire::MemoryRange { phys, pages, .. }: &wire::MemoryRange,
) -> Result<Range<u64>, Refusal> {
    require(pages <= wire::MEMORY_RANGE_PAGES, "a range that is given back has over 1024 pages")?;
    let end = phys.checked_add(u64::from(pages) * PAGE_SIZE).filter(|_| phys % PAGE_SIZE == 0);
    Ok(phys..end.ok_or(Refusal::Invalid("a range that is given back is unaligned or wraps"))?)
}

impl<'a> Request<'a> {
    pub fn decode(bytes: &'a [u8], features: u64) -> Result<Self, Refusal> {
        Ok(match read::<u8>(bytes)? {
            wire::T_ATTACH => {
                let wire::Attach { domain, endpoint, flags, reserved, .. } = read(bytes)?;
                let known =
                    if has(features, wire::F_BYPASS_CONFIG) { wire::ATTACH_F_BYPASS } else { 0 };
                require(flags & !known == 0, "an attach has an unknown flag")?;
                require(reserved == 0, "an attach has reserved bits set")?;
                Self::Attach { domain, endpoint, bypass: flags != 0 }
            }
            wire::T_DETACH => {
                let wire::Detach { domain, endpoint, .. } = read(bytes)?;
                Self::Detach { domain, endpoint }
            }
            wire::T_MAP => {
                let map: wire::Map = read(bytes)?;
                let (first, last) = (map.virt_start, map.virt_end);
                require(first <= last, "a map ends before it starts")?;
                let mapping = Mapping::new(first, last, map.phys_start, access(map.flags)?);
                Self::Map { domain: map.domain, mapping: Mapping { may_stray: true, ..mapping } }
            }
            wire::T_UNMAP => {
                let wire::Unmap { domain, virt_start: first, virt_end: last, .. } = read(bytes)?;
                require(first <= last, "an unmap ends before it starts")?;
                Self::Unmap { domain, first, last }
            }
            wire::T_PROBE => Self::Probe { endpoint: read::<wire::Probe>(bytes)?.endpoint },
            wire::T_HELLO => {
                Self::Hello(read(&padded::<wire::Hello>(bytes, wire::HELLO_MIN_SIZE)?)?)
            }
            wire::T_HOLDINGS => Self::Holdings(read(bytes)?),
            wire::T_DRIVER => {
                let report: wire::Driver =
                    read(&padded::<wire::Driver>(bytes, wire::DRIVER_MIN_SIZE)?)?;
                Self::Driver { endpoint: report.endpoint, driver: Driver::from_report(&report) }
            }
            wire::T_SWITCH => Self::Switch(read(bytes)?),
            wire::T_SLEEP => {
                let wire::Sleep { domain, from_address, .. } = read(bytes)?;
                Self::Sleep { domain, from_address }
            }
            wire::T_BATCH => {
                let wire::Batch { domain, count, .. } = read(bytes)?;
                require(count as usize <= wire::BATCH_MAX, "a batch has over 512 operations")?;
                let rest = &bytes[size_of::<wire::Batch>()..];
                let (ops, _) = <[wire::Op]>::ref_from_prefix_with_elems(rest, count as usize)
                    .map_err(|_| Refusal::Invalid("a batch is shorter than its count"))?;
                Self::Batch { domain, ops }
            }
            wire::T_MEMORY => {
                let word: wire::Memory = read(bytes)?;
                let (count, rest) = (word.count as usize, &bytes[size_of::<wire::Memory>()..]);
                require(count <= wire::MEMORY_RANGES, "over 16 ranges are given back at once")?;
                let (ranges, _) = <[wire::MemoryRange]>::ref_from_prefix_with_elems(rest, count)
                    .map_err(|_| Refusal::Invalid("a MEMORY request is shorter than its count"))?;
                Self::Memory {
                    word,
                    given_up: ranges.iter().map(given_up).collect::<Result<_, _>>()?,
                }
            }
            wire::T_COUNTERS => {
                let wire::ShareCounters { cpu, phys, size, .. } = read(bytes)?;
                let size = (size as usize).min(size_of::<wire::Counters>());
                require(size >= wire::COUNTERS_MIN_SIZE, "the counters are too short")?;
                Self::Counters { cpu, phys, size }
            }
            _ => return Err(Refusal::Unsupported("the request's type is unknown")),
        })
    }
}
