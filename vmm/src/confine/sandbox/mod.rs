//! What a tenant's process can still do if its guest takes it over.

use std::path::Path;

mod calls;
mod files;

pub use calls::{Role, keep_ignoring, restrict_calls};
pub use files::{Files, folder_of, has_landlock};

/// Confines a tenant that serves another VMM through sockets in this folder.
pub fn confine_server(mut files: Files, folder: &Path) -> anyhow::Result<()> {
    files.own(folder);
    files.restrict()?;
    restrict_calls(Role::Server)
}
