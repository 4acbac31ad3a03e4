//! Opening a host IOMMU group, through either of the kernel's interfaces.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use iommufd_ioctls::IommuFd;
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError, VfioIommufd, VfioOps};

use super::iommufd::Iommufd;
use super::type1::Type1;
use super::{AssignError, AssignedDevice, HostDevice, sysfs};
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

/// `/dev/iommu`, if every member can be opened for it too.
fn open_iommufd(
    members: &[HostDevice],
    shared: &mut Option<Arc<IommuFd>>,
) -> Result<Arc<IommuFd>, AssignError> {
    for member in members {
        open_file(&sysfs::device_file(&member.path).ok_or(AssignError::NoIommufd)?)?;
    }
    let iommufd = match shared.take() {
        Some(iommufd) => iommufd,
        None => Arc::new(IommuFd::new_from_fd(open_file(Path::new(IOMMUFD_FILE))?)),
    };
    Ok(shared.insert(iommufd).clone())
}

fn open_devices(
    members: Vec<HostDevice>,
    space: Arc<dyn VfioOps>,
) -> Result<Vec<Arc<AssignedDevice>>, AssignError> {
    let open = |member: HostDevice| {
        let address = member.address.clone();
        let device = VfioDevice::new(&member.path, space.clone(), true);
        let device = device.map_err(|error| explain(&member, error))?;
        AssignedDevice::new(member, device).map(Arc::new).map_err(|error| refused(&address, error))
    };
    members.into_iter().map(open).collect()
}

impl OpenGroup {
    /// The groups share one iommufd, without which the kernel does not reset a bus of several groups.
    pub(super) fn open_all(
        groups: Vec<Vec<HostDevice>>,
        backend: Backend,
    ) -> Result<Vec<Self>, AssignError> {
        let mut shared = None;
        groups.into_iter().map(|members| Self::open(members, backend, &mut shared)).collect()
    }

    fn open(
        members: Vec<HostDevice>,
        backend: Backend,
        shared: &mut Option<Arc<IommuFd>>,
    ) -> Result<Self, AssignError> {
        let first = members[0].clone();
        let iommufd = match backend {
            Backend::Auto => open_iommufd(&members, shared).ok(),
            Backend::Type1 => None,
            Backend::Iommufd => Some(open_iommufd(&members, shared)?),
        };
        let (explain, refused) =
            (|error| explain(&first, error), |error| refused(&first.address, error));
        if let Some(iommufd) = iommufd {
            let space = Arc::new(VfioIommufd::new(iommufd, None, None).map_err(explain)?);
            let devices = open_devices(members, space.clone())?;
            return Ok(Self { iommu: Box::new(Iommufd::new(space).map_err(refused)?), devices });
        }
        let container = Arc::new(VfioContainer::new(None).map_err(explain)?);
        let devices = open_devices(members, container.clone())?;
        Ok(Self { iommu: Box::new(Type1::new(container).map_err(refused)?), devices })
    }
}

fn refused(address: &str, error: impl ToString) -> AssignError {
    AssignError::Vfio(address.into(), error.to_string())
}

fn explain(device: &HostDevice, error: VfioError) -> AssignError {
    let in_use = AssignError::InUse(device.address.clone());
    match error {
        VfioError::OpenContainer(error) => {
            AssignError::Access { path: "/dev/vfio/vfio".into(), error }
        }
        VfioError::OpenGroup(error, _) if error.kind() == io::ErrorKind::ResourceBusy => in_use,
        VfioError::OpenGroup(error, group) => {
            AssignError::Access { path: format!("/dev/vfio/{group}"), error }
        }
        // The device is open through its group or its own file, or a groupmate is.
        VfioError::VfioDeviceBindIommufd(error)
            if [libc::EBUSY, libc::EINVAL].contains(&error.errno())
                || error.errno() == libc::EPERM && sysfs::interrupts_are_remapped() =>
        {
            in_use
        }
        VfioError::ContainerSetIOMMU(error) | VfioError::VfioDeviceBindIommufd(error)
            if error.errno() == libc::EPERM =>
        {
            AssignError::NoInterruptRemapping
        }
        other => refused(&device.address, other),
    }
}
