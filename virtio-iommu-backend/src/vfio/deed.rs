//! Open devices that pass from one process to another on the same host. Both then have the same files,
//! so only the one that has claimed a device may touch it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::iommufd::Iommufd;
use super::type1::Type1;
use super::{AssignError, AssignedDevice, HostDevice, OpenGroup, sysfs};
use crate::host_iommu::HostIommu;

/// The address space of a group.
pub(super) struct Space {
    /// A type1 container, or the iommufd.
    pub file: Arc<File>,
    pub kind: SpaceKind,
    is_ours: AtomicBool,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum SpaceKind {
    /// The kernel tells only how many mappings are left, so this keeps the number of an empty container.
    Type1 {
        max_mappings: u32,
    },
    Iommufd {
        id: u32,
    },
}

impl Space {
    pub fn new(file: Arc<File>, kind: SpaceKind, is_ours: bool) -> Arc<Self> {
        Arc::new(Self { file, kind, is_ours: is_ours.into() })
    }

    pub fn is_ours(&self) -> bool {
        self.is_ours.load(Ordering::SeqCst)
    }

    pub fn set_ours(&self, is_ours: bool) {
        self.is_ours.store(is_ours, Ordering::SeqCst);
    }
}

/// What another process needs to know of an open device, beside its files.
#[derive(Clone, Deserialize, Serialize)]
pub struct Deed {
    pub(super) address: String,
    pub(super) space: SpaceKind,
    /// The offsets and values that VFIO writes to the device when an eventfd is signalled.
    pub(super) signals: Vec<(u32, u32)>,
}

/// A deed with its files: the device's, its address space's, its group's under type1, and the eventfds.
pub struct Conveyed(pub Deed, pub Vec<OwnedFd>);

impl Deed {
    pub fn file_count(&self) -> usize {
        2 + usize::from(matches!(self.space, SpaceKind::Type1 { .. })) + self.signals.len()
    }
}

fn adopt_group(members: &[HostDevice], all: &mut Vec<Conveyed>) -> io::Result<OpenGroup> {
    let (mut shared, mut devices) = (None, Vec::new());
    for member in members {
        let missing =
            || io::Error::other(format!("the last process has not passed {} on", member.address));
        let place = all.iter().position(|it| it.0.address == member.address).ok_or_else(missing)?;
        let Conveyed(deed, files) = all.swap_remove(place);
        let mut files = files.into_iter();
        let mut next = || files.next().map(File::from).ok_or_else(missing);
        let (file, space) = (next()?, Space::new(next()?.into(), deed.space, false));
        let has_group = matches!(deed.space, SpaceKind::Type1 { .. });
        let group = has_group.then(next).transpose()?.map(Arc::new);
        let (space, group) = shared.get_or_insert((space, group)).clone();
        let device = AssignedDevice::new(member.clone(), file, group, space)?;
        device.keep_signals(deed.signals.into_iter().zip(files));
        devices.push(Arc::new(device));
    }
    let iommu: Box<dyn HostIommu> = match shared.ok_or(io::ErrorKind::NotFound)? {
        (space, Some(group)) => Box::new(Type1::of(space, group)?),
        (space, None) => Box::new(Iommufd::of(space)?),
    };
    Ok(OpenGroup { iommu, devices })
}

/// Takes devices that another process still uses. They stay untouched until [`AssignedDevice::claim`].
pub fn adopt(paths: &[&Path], mut conveyed: Vec<Conveyed>) -> Result<Vec<OpenGroup>, AssignError> {
    let adopt = |members: Vec<HostDevice>| {
        adopt_group(&members, &mut conveyed)
            .map_err(|error| AssignError::Vfio(members[0].address.clone(), error.to_string()))
    };
    sysfs::whole_groups(paths)?.into_iter().map(adopt).collect()
}
