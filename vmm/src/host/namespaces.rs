//! Whether a container depends on a NIC. sysfs and netlink show only one network namespace at a time.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::device::names_in;

/// `nlmsghdr`, and then `ifinfomsg`.
const LINK_HEAD: usize = 32;
/// Their link is a peer, whose number may be anything.
const PAIRED: [&[u8]; 2] = [b"veth\0", b"netkit\0"];

/// A device's `net` folder lists only our interfaces, but its link count has them all.
pub fn has_hidden_interface(net_folder: &Path) -> bool {
    let all = net_folder.metadata().map_or(0, |folder| folder.nlink().saturating_sub(2));
    all > names_in(net_folder).len() as u64
}

/// Those that a process is in, and those that have a name.
fn other_namespaces() -> io::Result<Vec<File>> {
    let within = |folder: &'static str| {
        names_in(folder).into_iter().map(move |it| Path::new(folder).join(it))
    };
    let of_processes = within("/proc").map(|process| process.join("ns/net"));
    let named = ["/run/netns", "/run/docker/netns"].into_iter().flat_map(within);
    let ours = fs::metadata("/proc/self/ns/net")?;
    let mut seen = BTreeSet::from([ours.ino()]);
    let is_new = |path: &PathBuf| {
        path.metadata().is_ok_and(|it| it.dev() == ours.dev() && seen.insert(it.ino()))
    };
    Ok(of_processes.chain(named).filter(is_new).filter_map(|path| File::open(path).ok()).collect())
}

/// A socket stays in the namespace that it was made in.
fn netlink_in(namespace: &File) -> io::Result<OwnedFd> {
    let open = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        Ok(socket(AddressFamily::NETLINK, SocketType::RAW, None)?)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, open)?;
        thread.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
    })
}

/// Messages and attributes both start with their length, which is under 64 KiB.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(*bytes.first_chunk()?));
        let record = bytes.get(..length).filter(|_| length >= 4)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let is_wanted = |record: &&[u8]| u16::from_ne_bytes([record[2], record[3]]) & 0x3fff == kind;
    records(attributes).find(is_wanted).map(|record| &record[4..])
}

/// Whether this link is a macvlan, a VLAN or the like, on that interface of another namespace.
fn stands_on(link: &[u8], index: u32) -> bool {
    let kind =
        attribute(link, libc::IFLA_LINKINFO).and_then(|it| attribute(it, libc::IFLA_INFO_KIND));
    attribute(link, libc::IFLA_LINK_NETNSID).is_some()
        && attribute(link, libc::IFLA_LINK) == Some(&index.to_ne_bytes())
        && kind.is_some_and(|kind| !PAIRED.contains(&kind))
}

fn has_link_on(namespace: &File, index: u32) -> io::Result<bool> {
    let netlink = netlink_in(namespace)?;
    let mut request = [0; LINK_HEAD];
    request[0] = LINK_HEAD as u8;
    request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    send(&netlink, &request, SendFlags::empty())?;
    let mut buffer = vec![0; 32 << 10];
    loop {
        let (length, _) = recv(&netlink, &mut buffer[..], RecvFlags::empty())?;
        for message in records(&buffer[..length]) {
            match message.get(4).map(|kind| i32::from(*kind)) {
                Some(libc::NLMSG_DONE) => return Ok(false),
                Some(libc::NLMSG_ERROR) => return Err(io::Error::other("netlink lists no links")),
                _ if message.get(LINK_HEAD..).is_some_and(|it| stands_on(it, index)) => {
                    return Ok(true);
                }
                _ => {}
            }
        }
    }
}

/// Whether another namespace has an interface on top of this one of ours.
pub fn carries_another_namespace(interface: &str) -> io::Result<bool> {
    let index = nix::net::if_::if_nametoindex(interface)?;
    for namespace in other_namespaces()? {
        if has_link_on(&namespace, index)? {
            return Ok(true);
        }
    }
    Ok(false)
}
