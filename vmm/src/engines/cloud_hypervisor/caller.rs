//! Telling that a fleet engine has given its VM up without ending it. That VM would keep its devices.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, getppid, pidfd_open};

use super::proxy::ApiSocket;
use crate::config::{Author, TenantSpec};

pub enum Caller {
    /// A pod's shim, by its pidfd. runtime-rs leaves behind a VM that has failed to start.
    Shim(OwnedFd),
    /// libvirt, by the socket and the pipe that it has made, with their inodes. Version 11.3 only
    /// removes them when it destroys a domain. They outlast a restart of its daemon.
    Files([(PathBuf, u64); 2]),
}

impl Caller {
    /// Call it before the fork.
    pub fn shim(spec: &TenantSpec) -> io::Result<Option<Self>> {
        let runs_a_pod = spec.author == Author::FleetEngine { runs_a_pod: true };
        let Some(parent) = getppid().filter(|_| runs_a_pod) else { return Ok(None) };
        Ok(Some(Self::Shim(pidfd_open(parent, PidfdFlags::empty())?)))
    }

    pub fn by_files(socket: &ApiSocket, pipe: PathBuf) -> Option<Self> {
        let ApiSocket::Inherited(listener) = socket else { return None };
        let socket = listener.local_addr().ok()?.as_pathname()?.to_owned();
        let with_inode = |path: PathBuf| path.metadata().ok().map(|file| (path, file.ino()));
        Some(Self::Files([with_inode(socket)?, with_inode(pipe)?]))
    }

    pub fn has_left(&self) -> bool {
        match self {
            Self::Shim(pidfd) => {
                poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
            }
            Self::Files(files) => files.iter().all(|(path, inode)| match path.metadata() {
                Ok(file) => file.ino() != *inode,
                Err(error) => error.kind() == ErrorKind::NotFound,
            }),
        }
    }
}
