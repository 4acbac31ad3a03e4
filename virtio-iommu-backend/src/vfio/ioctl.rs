//! The VFIO requests that `vfio-ioctls` does not make for us.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_TYPE};

/// # Safety
/// `argument` must be what the ioctl takes, and as long as its `argsz` says.
pub unsafe fn ioctl<T: ?Sized>(
    file: &impl AsRawFd,
    number: u32,
    argument: &mut T,
) -> io::Result<()> {
    let request = u32::from(VFIO_TYPE) << 8 | (VFIO_BASE + number);
    let argument = std::ptr::from_mut(argument).cast::<u8>();
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), request as _, argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
