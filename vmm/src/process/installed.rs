//! Whether a program that runs has been upgraded on disk since it started.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Installed {
    path: PathBuf,
    at_launch: Option<(u64, u64, i64)>,
}

/// A package manager replaces a file by a rename, and the new one may get the old one's number later.
fn identity(path: &Path) -> Option<(u64, u64, i64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino(), file.mtime()))
}

impl Installed {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn at(path: PathBuf) -> Self {
        Self { at_launch: identity(&path), path }
    }

    /// A file that is out of the tenant's sight counts as unchanged.
    pub fn is_replaced(&self) -> bool {
        identity(&self.path).zip(self.at_launch).is_some_and(|(now, then)| now != then)
    }
}
