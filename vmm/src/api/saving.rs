//! The routes that save or move a guest. Their connections stop being HTTP, because both sides have to speak.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::anyhow;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;

use super::replies::{Reply, body_of, from_json, no_content};
use crate::api::{self, SNAPSHOT_PROTOCOL};
use crate::process::threads::on_a_thread;
use crate::tenant::{Failure, Tenant, moving, snapshot};

/// The socket under a connection, for blocking calls, and what has been read from it already.
pub(super) async fn bare_socket(upgrade: OnUpgrade) -> anyhow::Result<(UnixStream, Vec<u8>)> {
    let parts = upgrade.await?.downcast::<TokioIo<tokio::net::UnixStream>>();
    let parts = parts.map_err(|_| anyhow!("the connection is no Unix socket"))?;
    Ok((parts.io.into_inner().into_std()?, parts.read_buf.into()))
}

pub async fn begin(route: &str, mut request: Request<Incoming>, tenant: &Arc<Tenant>) -> Reply {
    if request.headers().get(UPGRADE).is_none_or(|it| it != SNAPSHOT_PROTOCOL) {
        return Err(Failure::bad_request(format!("give the header Upgrade: {SNAPSHOT_PROTOCOL}")));
    }
    let (upgrade, tenant) = (hyper::upgrade::on(&mut request), tenant.clone());
    let body = body_of(request).await?;
    let wish = if body.is_empty() { api::Wish::default() } else { from_json(&body)? };
    let work: fn(&Arc<Tenant>, UnixStream, &api::Wish) -> _ = match route {
        api::MIGRATE => moving::migrate,
        api::UPGRADE => moving::upgrade,
        _ => |tenant, client, _| snapshot::save(tenant, client),
    };
    let serve = async move {
        let (client, _) = bare_socket(upgrade).await?;
        on_a_thread(move || work(&tenant, client, &wish)).await?
    };
    tokio::spawn(async { serve.await.unwrap_or_else(|error| log::warn!("{error:#}")) });

    let mut response = no_content();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    for (name, value) in [(CONNECTION, "upgrade"), (UPGRADE, SNAPSHOT_PROTOCOL)] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}
