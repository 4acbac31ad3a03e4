//! Where a tenant hears of faults: from the kernel's log if it may read that, else from the reader.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ringfence_backend::iommu::status::Fault;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;

use super::kernel_log;
use crate::process::environment;

const SOCKET_VARIABLE: &str = "RINGFENCE_FAULT_SOCKET";
pub(super) const MAX_LINE: u64 = 1024;

pub fn socket_path() -> PathBuf {
    environment::path(SOCKET_VARIABLE).unwrap_or("/run/ringfence-faults/socket".into())
}

pub fn can_be_heard() -> bool {
    kernel_log::open().is_ok() || UnixStream::connect(socket_path()).is_ok()
}

pub enum Source {
    /// The kernel's log, with the addresses of the host's devices.
    Kernel(Receiver, Vec<String>),
    Reader(BufReader<tokio::net::UnixStream>),
}

impl Source {
    /// Call it within a runtime.
    pub fn open() -> io::Result<Self> {
        Self::kernel().or_else(|_| {
            let stream = UnixStream::connect(socket_path())?;
            stream.set_nonblocking(true)?;
            Ok(Self::Reader(BufReader::new(tokio::net::UnixStream::from_std(stream)?)))
        })
    }

    pub fn kernel() -> io::Result<Self> {
        let (log, mut on_host) = (Receiver::from_file_unchecked(kernel_log::open()?)?, Vec::new());
        kernel_log::list_devices(&mut on_host);
        Ok(Self::Kernel(log, on_host))
    }

    /// The host's next fault, of any device.
    pub async fn next(&mut self) -> io::Result<Fault> {
        match self {
            Self::Kernel(log, on_host) => kernel_log::next_fault(log, on_host).await,
            Self::Reader(stream) => {
                let mut line = String::new();
                match stream.take(MAX_LINE).read_line(&mut line).await? {
                    0 => Err(ErrorKind::UnexpectedEof.into()),
                    _ => Ok(serde_json::from_str(&line)?),
                }
            }
        }
    }
}
