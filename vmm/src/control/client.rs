//! Asks a running tenant.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http_body_util::{BodyExt, Empty};
use hyper::Request;
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use super::{STATUS_ROUTE, TenantName, TenantStatus, socket};

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn status(name: &TenantName) -> anyhow::Result<TenantStatus> {
    let answer = async { tokio::time::timeout(TIMEOUT, get(name, STATUS_ROUTE)).await };
    let body = super::runtime()?.block_on(answer).ok();
    let body = body.with_context(|| format!("{name} did not answer within {TIMEOUT:?}"))??;
    serde_json::from_slice(&body).with_context(|| format!("cannot read the status of {name}"))
}

async fn get(name: &TenantName, route: &str) -> anyhow::Result<Bytes> {
    let folder = socket::folder();
    let stream = match UnixStream::connect(socket::path_in(&folder, name)).await {
        Ok(stream) => stream,
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            bail!("no tenant called {name} is running; each has a socket in {}", folder.display())
        }
        Err(error) => bail!("cannot reach {name} in {}: {error}", folder.display()),
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::get(route).header("host", "localhost").body(Empty::<Bytes>::new())?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = body.collect().await?.to_bytes();
    ensure!(head.status.is_success(), "{name} refused: {}", String::from_utf8_lossy(&body));
    Ok(body)
}
