//! What a tenant's process may do: its sandbox, and a user of its own.

pub mod own_user;
pub mod sandbox;
