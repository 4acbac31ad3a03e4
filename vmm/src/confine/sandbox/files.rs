//! Landlock: the files that a tenant may open, make and remove.

use std::path::{Path, PathBuf};

use anyhow::Context;
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, make_bitflags,
};
use ringfence_backend::vfio::IOMMUFD_FILE;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;

use crate::host::device::RECORDS;

/// The first that covers truncation. cloud-hypervisor insists on the same.
const VERSION: ABI = ABI::V3;
const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir});
const WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{WriteFile | Truncate});
const FILL: BitFlags<AccessFs> =
    make_bitflags!(AccessFs::{MakeSock | MakeReg | MakeFifo | MakeSym | RemoveFile});

/// A path that is absent or out of reach gets no rule.
#[derive(Default)]
pub struct Files(Vec<(PathBuf, BitFlags<AccessFs>)>);

pub fn has_landlock() -> bool {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset.handle_access(AccessFs::from_all(VERSION)).is_ok()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(".".as_ref())
}

impl Files {
    /// What every tenant needs: to assign devices, to hear of faults, and to remove its socket.
    pub fn of_tenant(control_socket: &Path) -> Self {
        let mut files = Self(Vec::new());
        files.remove(control_socket);
        ["/sys", "/proc", "/dev/kmsg", RECORDS].into_iter().for_each(|path| files.read(path));
        ["/dev/vfio", IOMMUFD_FILE].into_iter().for_each(|path| files.read_and_write(path));
        files
    }

    pub fn read(&mut self, path: impl Into<PathBuf>) {
        self.0.push((path.into(), READ));
    }

    pub fn run(&mut self, path: impl Into<PathBuf>) {
        self.0.push((path.into(), READ | AccessFs::Execute));
    }

    pub fn read_and_write(&mut self, path: impl Into<PathBuf>) {
        self.0.push((path.into(), READ | WRITE));
    }

    pub fn create(&mut self, path: &Path) {
        self.0.push(match path.exists() {
            true => (path.into(), READ | WRITE),
            false => (folder_of(path).into(), READ | WRITE | AccessFs::MakeReg),
        });
    }

    pub fn listen(&mut self, socket: &Path) {
        self.0.push((folder_of(socket).into(), AccessFs::MakeSock | AccessFs::RemoveFile));
    }

    /// The process may read, write, make and remove files and sockets anywhere below this.
    pub fn share(&mut self, path: impl Into<PathBuf>) {
        self.0.push((
            path.into(),
            READ | WRITE | AccessFs::MakeReg | AccessFs::MakeSock | AccessFs::RemoveFile,
        ));
    }

    /// Landlock can allow that only for a whole folder.
    pub fn remove(&mut self, path: &Path) {
        self.0.push((folder_of(path).into(), AccessFs::RemoveFile.into()));
    }

    /// The process may fill the folder, and remove it.
    pub fn own(&mut self, folder: &Path) {
        self.0.push((folder.into(), READ | WRITE | FILL));
        self.0.push((folder_of(folder).into(), AccessFs::RemoveDir.into()));
    }

    /// Call it before starting threads: it binds only this one, and those that this one starts.
    pub fn restrict(self) -> anyhow::Result<()> {
        let restrict = || {
            let mut ruleset =
                Ruleset::default().handle_access(AccessFs::from_all(VERSION))?.create()?;
            for (path, access) in self.0 {
                match open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                    Ok(file) => ruleset = ruleset.add_rule(PathBeneath::new(file, access))?,
                    Err(error @ (Errno::NOMEM | Errno::MFILE | Errno::NFILE)) => {
                        return Err(error.into());
                    }
                    // If the tenant needs it, its own open says what is wrong.
                    Err(_) => {}
                }
            }
            anyhow::Ok(ruleset.restrict_self()?)
        };
        let status = restrict().context("cannot apply Landlock; --no-sandbox runs without it")?;
        if status.ruleset == RulesetStatus::NotEnforced {
            log::warn!("this kernel has no Landlock, so only seccomp confines the tenant");
        }
        Ok(())
    }
}
