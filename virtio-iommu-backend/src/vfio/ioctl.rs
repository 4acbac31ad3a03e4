//! Requests to VFIO and iommufd, and the chains of capabilities in their answers.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_TYPE};
use zerocopy::FromBytes;

/// Room for an answer with its capabilities.
pub const INFO_SIZE: usize = 4096;

/// `number` is whole, as iommufd's header has it.
///
/// # Safety
/// `argument` must be what the ioctl takes: a value, or a pointer to as much as its size says.
pub unsafe fn raw_ioctl(file: &impl AsRawFd, number: u32, argument: usize) -> io::Result<i32> {
    let request = u32::from(VFIO_TYPE) << 8 | number;
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), request as _, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// `number` counts from VFIO's first.
///
/// # Safety
/// `argument` must be what the ioctl takes, and as long as its `argsz` says.
pub unsafe fn ioctl<T: ?Sized>(
    file: &impl AsRawFd,
    number: u32,
    argument: &mut T,
) -> io::Result<()> {
    let address = std::ptr::from_mut(argument).cast::<u8>().expose_provenance();
    // SAFETY: the caller vouches for the argument.
    unsafe { raw_ioctl(file, VFIO_BASE + number, address) }.map(drop)
}

pub fn field<T: FromBytes>(info: &[u8], offset: usize) -> Option<T> {
    T::read_from_prefix(info.get(offset..)?).ok().map(|(value, _)| value)
}

/// Each capability's id and place, given where the answer names the first.
pub fn capabilities(info: &[u8], link: usize) -> impl Iterator<Item = (u32, usize)> {
    let follow = move |link| field::<u32>(info, link).filter(|at| *at != 0).map(|at| at as usize);
    let places = std::iter::successors(follow(link), move |at| follow(at + 4));
    places.filter_map(|at| Some((field::<u16>(info, at)?.into(), at)))
}

/// Of a capability that is a count and then so many pairs.
pub fn pairs_in(info: &[u8], at: usize) -> Option<Vec<[u64; 2]>> {
    (0..field::<u32>(info, at + 8)? as usize)
        .map(|index| field(info, at + 16 + 16 * index))
        .collect()
}
