//! The entries that a tenant's user has in ACLs. Each is noted before it is made, so that the next
//! launch can take back what the tenant no longer names.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::account::Account;
use super::needs::{Needs, Use};
use super::{acl, trust};
use crate::control::TenantName;
use crate::file_lock;

/// A file for each tenant, in which each path ends with a NUL.
const RECORDS: &str = "/var/lib/ringfence/grants";

pub struct Grants<'a> {
    account: &'a Account,
    path: PathBuf,
    record: File,
}

fn is_locked(path: &Path) -> bool {
    let locked = File::options()
        .read(true)
        .write(true)
        .open(path)
        .and_then(|file| file_lock::for_writing(&file));
    locked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

impl<'a> Grants<'a> {
    pub fn open(name: &TenantName, account: &'a Account) -> anyhow::Result<Self> {
        let path = Path::new(RECORDS).join(name.to_string());
        trust::check_safe_for_root(&path)?;
        let record = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(RECORDS)
            .and_then(|()| File::options().create(true).append(true).open(&path));
        Ok(Self {
            account,
            record: record.with_context(|| format!("cannot write {}", path.display()))?,
            path,
        })
    }

    pub fn take_back_all(&mut self) -> anyhow::Result<()> {
        let uid = self.account.uid;
        for path in fs::read(&self.path)?
            .split(|byte| *byte == 0)
            .map(|bytes| Path::new(OsStr::from_bytes(bytes)))
        {
            if acl::of_tenants(path)?.iter().any(|entry| entry.user == Some(uid)) {
                acl::change(path, &[format!("--remove=user:{uid}")])?;
            }
        }
        Ok(self.record.set_len(0)?)
    }

    fn grant(&mut self, path: &Path, rights: &str, more: Vec<String>) -> anyhow::Result<()> {
        self.record.write_all(&[path.as_os_str().as_bytes(), b"\0"].concat())?;
        self.record.sync_data()?;
        // Tenants that start together change the same devices and folders, and setfacl takes no lock.
        let lock = File::open(RECORDS)?;
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive)?;
        acl::change(
            path,
            &[vec![format!("--modify=user:{}:{rights}", self.account.uid)], more].concat(),
        )
    }

    /// Whether the user lacks any of these bits of a mode.
    fn lacks(&self, path: &Path, bits: u32) -> bool {
        path.metadata().is_ok_and(|it| it.uid() != self.account.uid && it.mode() & bits != bits)
    }

    /// Lets the user pass through the folders above it, but not list them.
    pub fn open_way_to(&mut self, path: &Path) -> anyhow::Result<()> {
        let (typed, real) = (std::path::absolute(path)?, path.canonicalize()?);
        for folder in typed.ancestors().skip(1).chain(real.ancestors().skip(1)) {
            let has_entry = || {
                acl::of_tenants(folder)
                    .is_ok_and(|all| all.iter().any(|it| it.user == Some(self.account.uid)))
            };
            if self.lacks(folder, 0o1) && !has_entry() {
                self.grant(folder, "x", Vec::new())?;
            }
        }
        Ok(())
    }

    /// A disk or a log may have been another tenant's.
    fn grant_alone(&mut self, path: &Path) -> anyhow::Result<()> {
        ensure!(!is_locked(path), "it is in use, as a disk or as another tenant's log");
        let others = acl::of_tenants(path)?
            .into_iter()
            .filter_map(|entry| entry.user)
            .filter(|uid| *uid != self.account.uid);
        let removals = others.map(|uid| format!("--remove=user:{uid}"));
        self.grant(path, "rw", removals.chain(["--modify=other::-".into()]).collect())
    }

    fn give_one(&mut self, path: &Path, need: Use) -> anyhow::Result<()> {
        let is_up_to_user = || match trust::weakness_of(path)? {
            Some(weakness) if weakness.user == Some(self.account.uid) => Ok(Some(weakness.part)),
            Some(weakness) => bail!(trust::refusal(path, &weakness)),
            None => Ok(None),
        };
        if need == Use::Log && is_up_to_user()?.is_none() && !path.exists() {
            // If it cannot be made, the tenant's own open says why.
            let _ = File::options().write(true).create_new(true).mode(0o600).open(path);
        }
        // Root does not follow a path that the user could change.
        if let Some(its_folder) = is_up_to_user()? {
            return self.open_way_to(&its_folder);
        }
        let Some(real) = path.canonicalize().ok().filter(|real| !real.is_dir()) else {
            return Ok(());
        };
        self.open_way_to(path)?;
        let is_owner = real.metadata()?.uid() == self.account.uid;
        match need {
            Use::Read if self.lacks(&real, 0o4) => self.grant(&real, "r", Vec::new()),
            Use::Own | Use::Log if real.is_file() && !is_owner => self.grant_alone(&real),
            Use::Own | Use::Log | Use::Share if self.lacks(&real, 0o6) => {
                self.grant(&real, "rw", Vec::new())
            }
            _ => Ok(()),
        }
    }

    pub fn give(&mut self, needs: &Needs) -> anyhow::Result<()> {
        needs.0.iter().try_for_each(|(path, need)| {
            self.give_one(path, *need).with_context(|| {
                format!("cannot give {} access to {}", self.account.name, path.display())
            })
        })
    }
}
