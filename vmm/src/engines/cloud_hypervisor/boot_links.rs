//! cloud-hypervisor opens the kernel anew at each boot, but its Landlock lets it reach only the file
//! that was there at launch. So it boots from a link in the tenant's folder, and a copy takes the
//! link's place when the operator has replaced the file.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;
use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::config::{TenantSpec, flag};
use crate::engines::boot_files::open_boot_file;
use crate::engines::helper::Helper;

type Version = (u64, u64, u64, i64, i64);

fn version_of(file: &Metadata) -> Version {
    (file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

struct Link {
    given: PathBuf,
    link: PathBuf,
    version: Version,
}

pub struct BootLinks {
    /// The descriptors that cloud-hypervisor has to inherit.
    pub inherited: Vec<RawFd>,
    links: Mutex<Vec<Link>>,
}

impl Link {
    fn follow(&mut self, helper: &Helper) -> anyhow::Result<bool> {
        let mut file = helper.open(&self.given)?;
        let version = version_of(&file.metadata()?);
        if version != self.version {
            let copy = self.link.with_extension("new");
            let copied = File::create(&copy).and_then(|mut copy| io::copy(&mut file, &mut copy));
            copied
                .and_then(|_| fs::rename(&copy, &self.link))
                .inspect_err(|_| _ = fs::remove_file(&copy))
                .with_context(|| {
                    format!("cannot copy {} to {}", self.given.display(), copy.display())
                })?;
        }
        Ok(std::mem::replace(&mut self.version, version) != version)
    }
}

impl BootLinks {
    /// Call it before the fork: cloud-hypervisor inherits the files that the links lead to, so that
    /// they outlast a rename. It changes the flags to the links.
    pub fn make(vm: &mut TenantSpec, folder: &Path) -> anyhow::Result<Self> {
        let (mut links, mut inherited) = (Vec::new(), Vec::new());
        for (flag, given) in vm.boot_files() {
            let (file, link) =
                (open_boot_file(flag, &given)?, folder.join(flag.0.trim_start_matches('-')));
            let version = version_of(&file.metadata()?);
            fcntl_setfd(&file, FdFlags::empty())?;
            symlink(format!("/proc/self/fd/{}", file.as_raw_fd()), &link)?;
            // The launcher closes it, with all else that cloud-hypervisor inherits.
            inherited.push(file.into_raw_fd());
            match flag {
                flag::KERNEL => vm.kernel = Some(link.clone()),
                flag::INITRAMFS => vm.initramfs = Some(link.clone()),
                _ => vm.firmware = Some(link.clone()),
            }
            links.push(Link { given, link, version });
        }
        Ok(Self { inherited, links: links.into() })
    }

    /// Returns whether a file has been replaced. A failure keeps the earlier file.
    pub fn follow(&self, helper: &Helper) -> anyhow::Result<bool> {
        let mut links = self.links.lock();
        links.iter_mut().try_fold(false, |any, link| Ok(link.follow(helper)? || any))
    }
}
