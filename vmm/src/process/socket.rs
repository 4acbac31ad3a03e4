//! Where tenants' sockets live, and who owns a name.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{
    DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown,
    symlink,
};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, fchmod, flock, unlinkat};
use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, listen, socket_with,
};
use rustix::process::geteuid;

use super::TenantName;
use crate::process::{environment, heirlooms};

const FOLDER_VARIABLE: &str = "RINGFENCE_RUNTIME_DIR";

pub fn folder() -> PathBuf {
    let own = environment::path("XDG_RUNTIME_DIR").filter(|_| !geteuid().is_root());
    environment::path(FOLDER_VARIABLE)
        .unwrap_or_else(|| own.unwrap_or("/run".into()).join("ringfence"))
}

pub fn make_folder() -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder())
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

fn launch_record(socket: &Path) -> PathBuf {
    socket.with_extension("launch")
}

/// What [`Socket::record_launch`] has noted for this running tenant.
pub fn launch_of(name: &TenantName) -> anyhow::Result<String> {
    let path = launch_record(&path_in(&folder(), name));
    fs::read_to_string(&path)
        .with_context(|| format!("cannot read how {name} was launched, in {}", path.display()))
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

/// Only this user can connect. It replaces a socket that nobody listens on.
fn listen_privately(path: &Path) -> io::Result<UnixListener> {
    remove_if_stale(path)?;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // The file gets the mode that the socket has when it is bound.
    fchmod(&socket, Mode::RWXU)?;
    bind(&socket, &SocketAddrUnix::new(path)?)?;
    listen(&socket, libc::SOMAXCONN).inspect_err(|_| _ = fs::remove_file(path))?;
    Ok(socket.into())
}

/// A listening socket that others cannot use. Its file goes with it.
pub struct Socket {
    pub listener: UnixListener,
    pub path: PathBuf,
    inode: u64,
    /// Whether it is a tenant's control socket, which may have the record of a launch beside it.
    is_tenants: bool,
}

impl Socket {
    pub fn claim(name: &TenantName) -> anyhow::Result<Self> {
        // In an upgrade, the predecessor has claimed the name.
        let socket = if heirlooms::are_ours() {
            Self::claim_in(&folder(), name)
        } else {
            Ok(Self::bind(path_in(&folder(), name))?)
        };
        let mut socket = socket?;
        socket.is_tenants = true;
        Ok(socket)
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
                    let _ = fs::remove_file(launch_record(&path));
                    Ok(socket)
                })
                .with_context(unusable),
        }
    }

    pub fn bind(path: PathBuf) -> io::Result<Self> {
        let listener =
            heirlooms::take_or_open(&heirlooms::name_of(&path), || listen_privately(&path))?;
        Ok(Self { listener, inode: fs::metadata(&path)?.ino(), path, is_tenants: false })
    }

    /// Makes a file beside the socket, which whoever may use the socket may read.
    pub fn create_beside(&self, path: &Path) -> io::Result<File> {
        let of_socket = self.path.metadata()?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        fchown(&file, Some(of_socket.uid()), None)?;
        file.set_permissions(PermissionsExt::from_mode(of_socket.mode() & 0o640)).map(|()| file)
    }

    /// Notes the tenant as a tenant file, before its guest runs. The sandbox cannot change that file.
    pub fn record_launch(&self, text: &str) -> io::Result<()> {
        self.create_beside(&launch_record(&self.path))?.write_all(text.as_bytes())
    }

    /// Notes, as root, the tenant's file for [`file_of`].
    pub fn vouch_for(&self, file: Option<&Path>) -> io::Result<()> {
        symlink(file.map_or(Ok("none".into()), std::path::absolute)?, file_link(&self.path))
    }

    /// A private folder for the tenant's other sockets. A killed tenant's is emptied.
    pub fn make_folder(&self) -> anyhow::Result<Folder> {
        let root = self.path.with_extension("d");
        // A predecessor still needs its own sockets.
        let path = if heirlooms::are_ours() {
            root.clone()
        } else {
            root.join(std::process::id().to_string())
        };
        // Another user's can only be moved aside. If it stays, making it fails below.
        let aside = path.with_extension(format!("stale{}", std::process::id()));
        let _ = fs::remove_dir_all(&path).or_else(|_| fs::rename(&path, aside));
        let made = DirBuilder::new().mode(0o700).create(&path);
        made.with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Folder { path, root })
    }
}

/// Removed with its contents when it is dropped.
pub struct Folder {
    pub path: PathBuf,
    /// The first process's folder, in which each successor has one that is named by its process id.
    pub root: PathBuf,
}

impl Drop for Folder {
    fn drop(&mut self) {
        // What stays is removed by the next launch.
        if heirlooms::are_ours() {
            let _ = fs::remove_dir_all(&self.root);
            return;
        }
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_none_or(|name| name.parse::<u32>().is_err()) {
                let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
            }
        }
        let _ = unlinkat(CWD, &self.path, AtFlags::REMOVEDIR);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A later tenant may have replaced it already. One that stays is replaced by the next launch.
        if heirlooms::are_ours()
            && fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
        {
            if self.is_tenants {
                let _ = fs::remove_file(launch_record(&self.path));
            }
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
