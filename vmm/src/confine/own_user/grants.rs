//! The entries that a tenant's user has in ACLs. Each is noted before it is made, so that the next
//! launch can take back what the tenant no longer names.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, FlockOperation, flock};

use super::account::{Account, is_tenants_user};
use super::acl::{self, Who};
use super::needs::{Needs, Use};
use super::trust;
use crate::process::{TenantName, file_lock};

/// A file for each tenant. An entry there is its three letters of rights, its path, and a NUL.
const RECORDS: &str = "/var/lib/ringfence/grants";

#[derive(Clone, Copy)]
struct Rights(&'static str, Access);

const PASS: Rights = Rights("--x", Access::EXEC_OK);
const READ: Rights = Rights("r--", Access::READ_OK);
const WRITE: Rights = Rights("rw-", Access::READ_OK.union(Access::WRITE_OK));

pub struct Grants<'a> {
    account: &'a Account,
    path: PathBuf,
    record: File,
    /// Tenants that start together change the same devices and folders, and setfacl takes no lock.
    _turn: File,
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
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(RECORDS)?;
            let turn = File::open(RECORDS)?;
            flock(&turn, FlockOperation::LockExclusive)?;
            anyhow::Ok((File::options().create(true).append(true).open(&path)?, turn))
        };
        let (record, _turn) = open().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { account, path, record, _turn })
    }

    /// An entry that the operator has changed since is the operator's.
    fn take_back(&self, path: &Path, rights: &[u8]) -> anyhow::Result<()> {
        let is_ours = |it: &acl::Entry| {
            it.who == Who::User(self.account.uid) && it.rights.as_bytes() == rights
        };
        match acl::entries(path)?.iter().any(is_ours) {
            true => acl::set(path, Who::User(self.account.uid), None),
            false => Ok(()),
        }
    }

    /// A file that has gone has taken its entries with it.
    pub fn take_back_shared(&self, path: &Path) -> anyhow::Result<()> {
        self.take_back(path, WRITE.0.as_bytes())
            .or_else(|it| if path.exists() { Err(it) } else { Ok(()) })
    }

    /// What cannot be reached or changed now stays in the record.
    pub fn take_back_all(&mut self) -> anyhow::Result<()> {
        let mut left = Vec::new();
        for noted in fs::read(&self.path)?.split(|byte| *byte == 0) {
            let Some((rights, path)) = noted.split_at_checked(3) else { continue };
            let path = Path::new(OsStr::from_bytes(path));
            let taken = self.take_back(path, rights).inspect_err(|error| {
                log::warn!(
                    "{} keeps its access to {}: {error:#}",
                    self.account.name,
                    path.display()
                )
            });
            if taken.is_err() || !path.exists() {
                left.extend([noted, b"\0"].concat());
            }
        }
        self.record.set_len(0)?;
        Ok(self.record.write_all(&left)?)
    }

    /// Grants the rights, unless the user has them already.
    fn grant(&mut self, path: &Path, Rights(letters, access): Rights) -> anyhow::Result<()> {
        if self.account.may(path, access)? {
            return Ok(());
        }
        // udev and logind remove all users' entries from this file when they like, and an upgrade opens it again.
        if path == Path::new("/dev/kvm") {
            return acl::set(path, Who::Group(Some(self.account.gid)), Some(letters));
        }
        self.record
            .write_all(&[letters.as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat())?;
        self.record.sync_data()?;
        acl::set(path, Who::User(self.account.uid), Some(letters))
    }

    /// Lets the user pass through the folders above it, but not list them.
    pub fn open_way_to(&mut self, path: &Path) -> anyhow::Result<()> {
        for whole in [path.canonicalize()?, std::path::absolute(path)?] {
            for folder in Vec::from_iter(whole.ancestors().skip(1)).into_iter().rev() {
                self.grant(&folder.canonicalize()?, PASS)?;
            }
        }
        Ok(())
    }

    /// A disk or a log may have been another tenant's.
    fn keep_others_out(&self, path: &Path) -> anyhow::Result<()> {
        let is_anothers = |uid: &u32| *uid != self.account.uid && is_tenants_user(*uid);
        let users = acl::entries(path)?
            .into_iter()
            .filter_map(|it| if let Who::User(uid) = it.who { Some(uid) } else { None });
        for uid in users.filter(is_anothers) {
            ensure!(!is_locked(path), "it is in use, as a disk or as another tenant's log");
            acl::set(path, Who::User(uid), None)?;
        }
        let mode = path.metadata()?.mode();
        if mode & 0o7 != 0 {
            fs::set_permissions(path, PermissionsExt::from_mode(mode & 0o7770))
                .context("cannot take the rights of others away")?;
        }
        Ok(())
    }

    fn give_one(&mut self, path: &Path, need: Use) -> anyhow::Result<()> {
        let rights = if need == Use::Read { READ } else { WRITE };
        if need == Use::Log && trust::weakness_of(path)?.is_none() && !path.exists() {
            // If it cannot be made, the tenant's own open says why.
            let _ = File::options().write(true).create_new(true).mode(0o600).open(path);
        }
        // Root changes nothing behind a path that the user could change.
        if let Some(weakness) = trust::weakness_of(path)? {
            if weakness.user == Some(self.account.uid) {
                self.open_way_to(&weakness.part)?;
                if self.account.may(path, rights.1)? || !path.exists() {
                    return Ok(());
                }
            }
            bail!(trust::refusal(path, &weakness));
        }
        let Some(real) = path.canonicalize().ok().filter(|real| !real.is_dir()) else {
            return Ok(());
        };
        self.open_way_to(path)?;
        let kind = real.metadata()?.file_type();
        if matches!(need, Use::Own | Use::Log) && (kind.is_file() || kind.is_block_device()) {
            self.keep_others_out(&real)?;
        }
        self.grant(&real, rights)
    }

    pub fn give(&mut self, needs: &Needs) -> anyhow::Result<()> {
        needs.0.iter().filter(|(_, need)| *need != Use::Nothing).try_for_each(|(path, need)| {
            self.give_one(path, *need).with_context(|| {
                format!("cannot give {} access to {}", self.account.name, path.display())
            })
        })
    }
}
