//! Opening a host IOMMU group, through either of the kernel's interfaces.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::deed::Space;
use super::iommufd::Iommufd;
use super::type1::Type1;
use super::{AssignError, AssignedDevice, HostDevice, Obstacle, sysfs};
use crate::host_iommu::HostIommu;

pub const IOMMUFD_FILE: &str = "/dev/iommu";

/// The kernel's interface to the host IOMMU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    /// iommufd where this user can open it and the devices' own files, and else type1.
    #[default]
    Auto,
    Type1,
    Iommufd,
}

impl Backend {
    pub const ALL: [(&str, Self); 3] =
        [("auto", Self::Auto), ("type1", Self::Type1), ("iommufd", Self::Iommufd)];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

/// A host IOMMU group, opened: one address space and the devices in it.
pub struct OpenGroup {
    pub iommu: Box<dyn HostIommu>,
    pub devices: Vec<Arc<AssignedDevice>>,
}

fn open_file(path: &Path) -> Result<File, AssignError> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map_err(|error| AssignError::Access { path: path.display().to_string(), error })
}

/// `/dev/iommu` and the members' own files, if all of them can be opened.
fn open_for_iommufd(
    members: &[HostDevice],
    shared: &mut Option<Arc<File>>,
) -> Result<(Arc<File>, Vec<File>), AssignError> {
    let open =
        |it: &HostDevice| open_file(&sysfs::device_file(&it.path).ok_or(AssignError::NoIommufd)?);
    let files = members.iter().map(open).collect::<Result<_, _>>()?;
    let iommufd = match shared.take() {
        Some(iommufd) => iommufd,
        None => Arc::new(open_file(Path::new(IOMMUFD_FILE))?),
    };
    Ok((shared.insert(iommufd).clone(), files))
}

fn open_group_file(first: &HostDevice) -> Result<File, AssignError> {
    match open_file(format!("/dev/vfio/{}", first.group).as_ref()) {
        Err(AssignError::Access { error, .. }) if error.kind() == io::ErrorKind::ResourceBusy => {
            Err(AssignError::InUse(first.address.clone()))
        }
        result => result,
    }
}

impl OpenGroup {
    /// The groups share one iommufd, without which the kernel does not reset a bus of several groups.
    pub(super) fn open_all(
        groups: Vec<Vec<HostDevice>>,
        backend: Backend,
    ) -> Result<Vec<Self>, AssignError> {
        let mut shared = None;
        groups.into_iter().map(|members| Self::open(&members, backend, &mut shared)).collect()
    }

    fn open(
        members: &[HostDevice],
        backend: Backend,
        shared: &mut Option<Arc<File>>,
    ) -> Result<Self, AssignError> {
        let first = &members[0];
        let own_files = match backend {
            Backend::Auto => open_for_iommufd(members, shared).ok(),
            Backend::Type1 => None,
            Backend::Iommufd => Some(open_for_iommufd(members, shared)?),
        };
        if let Some((iommufd, files)) = own_files {
            let iommu =
                Iommufd::new(iommufd, &files).map_err(|error| match error.raw_os_error() {
                    // The device is open through its group or its own file, or a groupmate is.
                    Some(libc::EBUSY | libc::EINVAL | libc::EPERM)
                        if sysfs::interrupts_are_remapped() =>
                    {
                        obstacle_in(members).unwrap_or(AssignError::InUse(first.address.clone()))
                    }
                    _ => explain(members, error),
                })?;
            return Self::of(iommu.space.clone(), Box::new(iommu), members, files, None);
        }
        let (container, group) = (open_file("/dev/vfio/vfio".as_ref())?, open_group_file(first)?);
        let group = Arc::new(group);
        let open = || {
            let iommu = Type1::new(container, group.clone())?;
            let files = members.iter().map(|member| iommu.open_device(&member.address));
            io::Result::Ok((files.collect::<Result<_, _>>()?, iommu))
        };
        let (files, iommu) = open().map_err(|error| explain(members, error))?;
        Self::of(iommu.space.clone(), Box::new(iommu), members, files, Some(group))
    }

    fn of(
        space: Arc<Space>,
        iommu: Box<dyn HostIommu>,
        members: &[HostDevice],
        files: Vec<File>,
        group: Option<Arc<File>>,
    ) -> Result<Self, AssignError> {
        let assign = |(member, file): (&HostDevice, File)| {
            let device = AssignedDevice::new(member.clone(), file, group.clone(), space.clone());
            device
                .map(Arc::new)
                .map_err(|error| AssignError::Vfio(member.address.clone(), error.to_string()))
        };
        Ok(Self {
            iommu,
            devices: members.iter().zip(files).map(assign).collect::<Result<_, _>>()?,
        })
    }
}

fn obstacle_in(members: &[HostDevice]) -> Option<AssignError> {
    members
        .iter()
        .find_map(|it| Some(AssignError::Obstacle(it.address.clone(), Obstacle::of(&it.path)?)))
}

fn explain(members: &[HostDevice], error: io::Error) -> AssignError {
    obstacle_in(members).unwrap_or_else(|| match error.raw_os_error() {
        Some(libc::EPERM) if !sysfs::interrupts_are_remapped() => AssignError::NoInterruptRemapping,
        _ => AssignError::Vfio(members[0].address.clone(), error.to_string()),
    })
}
