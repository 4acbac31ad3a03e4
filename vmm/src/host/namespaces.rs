//! Containers, and whether one depends on a NIC. sysfs and netlink show only one network namespace at a time.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::device::names_in;
use super::netlink::Netlink;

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

fn netlink_in(namespace: &File) -> io::Result<Netlink> {
    let open = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        Netlink::open()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, open)?;
        thread.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
    })
}

/// Whether this link is a macvlan, a VLAN or the like, on that interface of another namespace.
fn stands_on(LinkMessage { attributes, .. }: &LinkMessage, index: u32) -> bool {
    // The link of a veth or a netkit is its peer, whose number may be anything.
    let is_stacked = |info: &LinkInfo| matches!(info, LinkInfo::Kind(kind) if ![InfoKind::Veth, InfoKind::Netkit].contains(kind));
    attributes.contains(&LinkAttribute::Link(index))
        && attributes.iter().any(|it| matches!(it, LinkAttribute::LinkNetNsId(_)))
        && attributes
            .iter()
            .any(|it| matches!(it, LinkAttribute::LinkInfo(all) if all.iter().any(is_stacked)))
}

/// Whether another namespace has an interface on top of this one of ours.
pub fn carries_another_namespace(interface: &str) -> io::Result<bool> {
    let index = nix::net::if_::if_nametoindex(interface)?;
    for namespace in other_namespaces()? {
        if netlink_in(&namespace)?.links()?.iter().any(|link| stands_on(link, index)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether this process has a namespace of process ids other than the host's, as a container does.
pub fn has_own_processes() -> bool {
    /// The kernel gives the first namespace this number.
    const OF_HOST: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() != OF_HOST)
}
