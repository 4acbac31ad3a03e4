//! Passing descriptors along with bytes on a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// The most that Linux passes in one message.
const MOST: usize = 253;

fn too_many() -> io::Error {
    io::Error::other(format!("a message may carry up to {MOST} descriptors"))
}

/// Returns how many of the bytes it has sent. The descriptors go with the first.
pub fn send(socket: &UnixStream, bytes: &[u8], files: &[impl AsFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let (mut control, files) =
        (SendAncillaryBuffer::new(&mut space), Vec::from_iter(files.iter().map(AsFd::as_fd)));
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&files)) {
        return Err(too_many());
    }
    Ok(retry_on_intr(|| {
        sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
    })?)
}

/// Reads as `Read::read` does, and adds the descriptors that have come to `files`.
pub fn receive(
    socket: &UnixStream,
    bytes: &mut [u8],
    files: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            files.extend(more);
        }
    }
    match message.flags.contains(ReturnFlags::CTRUNC) {
        true => Err(io::Error::other(format!(
            "a message's descriptors were lost: it has over {MOST}, or this process is at its limit"
        ))),
        false if files.len() > MOST => Err(too_many()),
        false => Ok(message.bytes),
    }
}

/// Whether it is open and stays so in a new program. Nothing that we open or adopt does.
#[allow(unsafe_code)]
pub fn passes_exec(fd: RawFd) -> bool {
    // SAFETY: F_GETFD only reads the descriptor's flags, and fails if it is not open.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == 0 }
}

/// A descriptor that our caller has passed, which no program that we start then gets.
#[allow(unsafe_code)]
pub fn adopt(fd: RawFd) -> anyhow::Result<OwnedFd> {
    anyhow::ensure!(passes_exec(fd), "descriptor {fd} was not passed to this process");
    // SAFETY: everything that we open closes on exec. This does not, so nothing here owns it.
    let adopted = unsafe { OwnedFd::from_raw_fd(fd) };
    rustix::io::fcntl_setfd(&adopted, rustix::io::FdFlags::CLOEXEC)?;
    Ok(adopted)
}
