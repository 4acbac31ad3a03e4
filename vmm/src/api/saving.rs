//! The route that sends a snapshot. Its connection stops being HTTP, because both sides have to speak.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::anyhow;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;

use super::replies::{Reply, no_content};
use crate::api::SNAPSHOT_PROTOCOL;
use crate::process::threads::on_a_thread;
use crate::tenant::{Failure, Tenant, snapshot};

/// The socket under a connection, for blocking calls, and what has been read from it already.
pub(super) async fn bare_socket(upgrade: OnUpgrade) -> anyhow::Result<(UnixStream, Vec<u8>)> {
    let parts = upgrade.await?.downcast::<TokioIo<tokio::net::UnixStream>>();
    let parts = parts.map_err(|_| anyhow!("the connection is no Unix socket"))?;
    let socket = parts.io.into_inner().into_std()?;
    socket.set_nonblocking(false)?;
    Ok((socket, parts.read_buf.into()))
}

pub fn begin(request: Request<Incoming>, tenant: &Arc<Tenant>) -> Reply {
    if request.headers().get(UPGRADE).is_none_or(|it| it != SNAPSHOT_PROTOCOL) {
        return Err(Failure::bad_request(format!("give the header Upgrade: {SNAPSHOT_PROTOCOL}")));
    }
    let (upgrade, tenant) = (hyper::upgrade::on(request), tenant.clone());
    let serve = async move {
        let (client, _) = bare_socket(upgrade).await?;
        on_a_thread(move || snapshot::save(&tenant, &client)).await?
    };
    tokio::spawn(async { serve.await.unwrap_or_else(|error| log::warn!("{error:#}")) });

    let mut response = no_content();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    for (name, value) in [(CONNECTION, "upgrade"), (UPGRADE, SNAPSHOT_PROTOCOL)] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}
