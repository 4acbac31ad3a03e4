//! The open files that a tenant's process leaves to its successor in an upgrade, because no second
//! process could open them: its listening sockets, its terminal, and the files that it has claimed.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

type Files = BTreeMap<String, OwnedFd>;

/// `None` unless this tenant can be upgraded. A copy would keep a file claimed that a client has removed.
static KEPT: Mutex<Option<Files>> = Mutex::new(None);
static INHERITED: Mutex<Files> = Mutex::new(BTreeMap::new());
static ARE_ANOTHERS: AtomicBool = AtomicBool::new(false);

/// The name of the heirloom that is open on this path.
pub fn name_of(path: &Path) -> String {
    std::path::absolute(path).unwrap_or(path.into()).to_string_lossy().into()
}

pub fn start_keeping() {
    KEPT.lock().get_or_insert_default();
}

pub fn keep(name: &str, file: impl AsFd) -> io::Result<()> {
    if let Some(kept) = &mut *KEPT.lock() {
        kept.insert(name.into(), file.as_fd().try_clone_to_owned()?);
    }
    Ok(())
}

/// Copies of all that were kept, for the successor.
pub fn all() -> io::Result<Vec<(String, OwnedFd)>> {
    KEPT.lock().iter().flatten().map(|(name, file)| Ok((name.clone(), file.try_clone()?))).collect()
}

/// Takes the predecessor's. They stay that process's own until [`set_ours`].
pub fn inherit(files: impl Iterator<Item = (String, OwnedFd)>) {
    INHERITED.lock().extend(files);
    set_ours(false);
}

pub fn take<T: From<OwnedFd>>(name: &str) -> Option<T> {
    INHERITED.lock().remove(name).map(T::from)
}

/// The inherited file of this name, or else a new one. Either is kept for the next successor.
pub fn take_or_open<T: From<OwnedFd> + AsFd, E: From<io::Error>>(
    name: &str,
    open: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let file = take(name).map_or_else(open, Ok)?;
    keep(name, &file)?;
    Ok(file)
}

pub fn set_ours(are_ours: bool) {
    ARE_ANOTHERS.store(!are_ours, Ordering::SeqCst);
}

/// False while they belong to a predecessor, and once they belong to a successor. This process must
/// then neither remove nor use them.
pub fn are_ours() -> bool {
    !ARE_ANOTHERS.load(Ordering::SeqCst)
}
