//! What a tenant's process can still do if its guest takes it over.

mod calls;
mod files;

pub use calls::{Role, restrict_calls};
pub use files::{Files, has_landlock};
