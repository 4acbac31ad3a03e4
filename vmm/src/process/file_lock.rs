//! Locks on disks and logs, of the kinds that QEMU and cloud-hypervisor see, and that see theirs.
//!
//! cloud-hypervisor locks a disk's bytes, for reading or writing. QEMU takes only read locks, on
//! single bytes that stand for what it does and for what it lets no other do.

use std::fs::File;
use std::io::{self, ErrorKind};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{FlockOperation, flock};

const QEMU_READS: i64 = 100;
const QEMU_WRITES: i64 = 101;
const QEMU_FORBIDS_WRITING: i64 = 201;
const QEMU_FORBIDS_RESIZING: i64 = 203;
/// A length that reaches to the end of the file, wherever that comes to be.
const ALL: i64 = 0;

fn range(kind: libc::c_int, start: i64, length: i64) -> libc::flock {
    let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: start, l_len: length, l_pid: 0 }
}

fn set(file: &File, kind: libc::c_int, start: i64, length: i64) -> io::Result<()> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&range(kind, start, length))) {
        Err(Errno::EACCES) => Err(ErrorKind::WouldBlock.into()),
        result => Ok(result.map(drop)?),
    }
}

/// Fails with `WouldBlock` if anyone else has the file.
pub fn for_writing(file: &File) -> io::Result<()> {
    set(file, libc::F_WRLCK, 0, ALL)?;
    // udev, mkfs and flock(1) see only this kind.
    Ok(flock(file, FlockOperation::NonBlockingLockExclusive)?)
}

/// Fails with `WouldBlock` if anyone writes the file.
pub fn for_reading(file: &File) -> io::Result<()> {
    for byte in [QEMU_READS, QEMU_FORBIDS_WRITING, QEMU_FORBIDS_RESIZING] {
        set(file, libc::F_RDLCK, byte, 1)?;
    }
    let mut found = range(libc::F_WRLCK, QEMU_WRITES, 1);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
    // A lock from the first byte on is that of another reader.
    if i32::from(found.l_type) != libc::F_UNLCK && found.l_start != 0 {
        return Err(ErrorKind::WouldBlock.into());
    }
    Ok(flock(file, FlockOperation::NonBlockingLockShared)?)
}

pub fn release(file: &File) -> io::Result<()> {
    flock(file, FlockOperation::Unlock)?;
    set(file, libc::F_UNLCK, 0, ALL)
}
