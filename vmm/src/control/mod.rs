//! A tenant's control socket: HTTP and JSON, off the guest's path.

pub mod api;
pub mod client;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod labels;
mod name;
mod patience;
mod power;
mod replies;
mod resizing;
mod routes;
mod server;
mod socket;
mod stop;
mod streams;
mod switching;
mod tenant;
mod upkeep;
mod usage;

pub use labels::{Label, Labels};
pub use name::TenantName;
pub use server::serve;
pub use socket::{Folder, Socket, file_of, folder_of, is_running, names};
pub use tenant::{EngineHandle, Identity, Tenant};

pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
