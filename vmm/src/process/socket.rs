//! Where tenants' sockets live, and who owns a name.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::process::{geteuid, umask};

use super::TenantName;
use crate::process::environment;

const FOLDER_VARIABLE: &str = "RINGFENCE_RUNTIME_DIR";

pub fn folder() -> PathBuf {
    let own = environment::path("XDG_RUNTIME_DIR").filter(|_| !geteuid().is_root());
    environment::path(FOLDER_VARIABLE)
        .unwrap_or_else(|| own.unwrap_or("/run".into()).join("ringfence"))
}

/// The folder that [`Socket::make_folder`] makes for this tenant.
pub fn folder_of(name: &TenantName) -> PathBuf {
    path_in(&folder(), name).with_extension("d")
}

pub fn path_in(folder: &Path, name: &TenantName) -> PathBuf {
    folder.join(format!("{name}.sock"))
}

fn file_link(socket: &Path) -> PathBuf {
    socket.with_extension("file")
}

/// The file that it was launched from. One with a user of its own could claim any, so root's note counts.
pub fn file_of(name: &TenantName, claimed: Option<PathBuf>) -> Option<PathBuf> {
    fs::read_link(file_link(&path_in(&folder(), name)))
        .map_or(claimed, |file| Some(file).filter(|it| it.is_absolute()))
}

/// Whether the running tenant was launched with `--own-user`.
pub fn has_own_user(name: &TenantName) -> bool {
    file_link(&path_in(&folder(), name)).is_symlink()
}

/// Removes a socket that nobody listens on, such as a killed process leaves.
pub fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    match is_socket && UnixStream::connect(path).is_err_and(refused) {
        true => fs::remove_file(path),
        false => Ok(()),
    }
}

pub fn is_running(name: &TenantName) -> bool {
    UnixStream::connect(path_in(&folder(), name)).is_ok()
}

/// The names of the tenants that have a socket, running or not.
pub fn names() -> anyhow::Result<Vec<TenantName>> {
    names_with(".sock")
}

/// The names of the tenants that have a file with this suffix.
pub fn names_with(suffix: &str) -> anyhow::Result<Vec<TenantName>> {
    let entries = match fs::read_dir(folder()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", folder().display()))?,
    };
    let name = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(suffix)?.parse().ok();
    Ok(entries.flatten().filter_map(name).collect())
}

/// A listening socket that others cannot use. Its file goes with it.
pub struct Socket {
    pub listener: UnixListener,
    pub path: PathBuf,
    inode: u64,
}

impl Socket {
    /// Call it before starting threads: it changes the umask for a moment.
    pub fn claim(name: &TenantName) -> anyhow::Result<Self> {
        Self::claim_in(&folder(), name)
    }

    fn claim_in(folder: &Path, name: &TenantName) -> anyhow::Result<Self> {
        let path = path_in(folder, name);
        let unusable = || {
            format!("cannot make {} (set {FOLDER_VARIABLE} to a folder of yours)", path.display())
        };
        DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(unusable)?;
        // If two launches both find a dead tenant's socket, only one may replace it.
        let lock = File::open(folder).with_context(unusable)?;
        flock(&lock, FlockOperation::LockExclusive).with_context(unusable)?;

        match Self::bind(path.clone()) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                bail!("a tenant called {name} is running; stop it, or choose another --name")
            }
            // The folder's owner could replace the socket anyway, and has to see when it is stale.
            result => result
                .and_then(|socket| {
                    let owner = geteuid().is_root().then_some(lock.metadata()?.uid());
                    lchown(&path, owner, None)?;
                    // Such a folder gives its files its own group, which is for whoever may operate tenants.
                    if lock.metadata()?.mode() & libc::S_ISGID != 0 {
                        fs::set_permissions(&path, PermissionsExt::from_mode(0o660))?;
                    }
                    // There is one only if the last tenant of this name had a user of its own.
                    let _ = fs::remove_file(file_link(&path));
                    Ok(socket)
                })
                .with_context(unusable),
        }
    }

    /// Replaces a socket that nobody listens on. Call it before starting threads too.
    pub fn bind(path: PathBuf) -> io::Result<Self> {
        remove_if_stale(&path)?;
        let mask = umask(Mode::RWXG | Mode::RWXO);
        let listener = UnixListener::bind(&path);
        umask(mask);
        Ok(Self { listener: listener?, inode: fs::metadata(&path)?.ino(), path })
    }

    /// Notes, as root, the tenant's file for [`file_of`].
    pub fn vouch_for(&self, file: Option<&Path>) -> io::Result<()> {
        symlink(file.map_or(Ok("none".into()), std::path::absolute)?, file_link(&self.path))
    }

    /// A private folder for the tenant's other sockets. A killed tenant's is emptied.
    pub fn make_folder(&self) -> anyhow::Result<Folder> {
        let path = self.path.with_extension("d");
        // Another user's can only be moved aside. If it stays, making it fails below.
        let aside = path.with_extension(format!("stale{}", std::process::id()));
        let _ = fs::remove_dir_all(&path).or_else(|_| fs::rename(&path, aside));
        let made = DirBuilder::new().mode(0o700).create(&path);
        made.with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Folder(path))
    }
}

/// Removed with its contents when it is dropped.
pub struct Folder(pub PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        // What stays is removed by the next launch.
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A successor may have replaced it already. One that stays is replaced by the next launch.
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[test]
fn a_name_is_held_while_its_tenant_lives() {
    use std::os::unix::fs::PermissionsExt;

    let (folder, name) = (tempfile::tempdir().unwrap(), "t1".parse().unwrap());
    let path = path_in(folder.path(), &name);
    drop(UnixListener::bind(&path).unwrap());

    let socket = Socket::claim_in(folder.path(), &name).expect("a dead tenant's name is free");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0);
    assert!(Socket::claim_in(folder.path(), &name).is_err());
    drop(socket);
    assert!(!path.exists());
}
