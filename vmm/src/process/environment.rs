//! Environment variables.

use std::path::PathBuf;

/// An empty variable counts as unset.
pub fn path(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
