//! A tenant's control socket: HTTP and JSON, off the guest's path.

pub mod api;
pub mod client;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod labels;
mod name;
mod routes;
mod server;
mod socket;
mod stop;
mod tenant;
mod upkeep;

pub use labels::{Label, Labels};
pub use name::TenantName;
pub use server::serve;
pub use socket::{Folder, Socket, names};
pub use tenant::{EngineHandle, Tenant};

pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
