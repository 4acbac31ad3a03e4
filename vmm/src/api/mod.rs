//! A tenant's control socket, which speaks HTTP and JSON off the guest's path, its client, and the metrics.

pub mod client;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod holders;
pub mod metrics;
mod replies;
mod routes;
mod saving;
mod schema;
mod server;
mod streams;

pub use holders::Holders;
pub use schema::*;
pub use server::Server;
