//! The connection of the command that stores a snapshot. No wait for it outlasts the tenant's stop.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, recv};

use crate::tenant::Tenant;

const GLANCE: Duration = Duration::from_millis(200);
/// A client that neither reads nor answers keeps the guest paused for no longer. Its disk may be slow to sync.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct Client<'a> {
    socket: &'a UnixStream,
    tenant: &'a Tenant,
}

impl<'a> Client<'a> {
    pub fn new(socket: &'a UnixStream, tenant: &'a Tenant) -> io::Result<Self> {
        socket.set_read_timeout(Some(GLANCE)).and(socket.set_write_timeout(Some(GLANCE)))?;
        Ok(Self { socket, tenant })
    }

    /// Whether the snapshot is still of use.
    pub fn waits(&self) -> bool {
        let peeked = recv(self.socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        !self.tenant.stop.has_begun() && !matches!(peeked, Ok((0, _)))
    }

    fn patiently(
        &self,
        mut call: impl FnMut(&UnixStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let start = Instant::now();
        loop {
            match call(self.socket) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if self.waits() && start.elapsed() < PATIENCE => {}
                Err(_) => {
                    // Later calls must not wait again.
                    self.socket.shutdown(std::net::Shutdown::Both)?;
                    return Err(io::Error::other(
                        "the client is too slow, or the tenant is stopping",
                    ));
                }
                done => return done,
            }
        }
    }
}

impl Read for Client<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|mut socket| socket.read(buffer))
    }
}

impl Write for Client<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
