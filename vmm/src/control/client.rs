//! Asks running tenants.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::api::{self, SetPolicy, Switched, TenantStatus};
use super::{TenantName, socket};
use crate::outcome::Ending;

/// For one tenant, and for each of many, where one that hangs must not hold up the rest.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const PATIENCE_AMONG_MANY: Duration = Duration::from_millis(700);
const MAX_ANSWER: usize = 1 << 20;

#[derive(Debug)]
struct NotRunning(String);

impl std::fmt::Display for NotRunning {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let folder = socket::folder();
        write!(
            out,
            "no tenant called {} is running; each has a socket in {}",
            self.0,
            folder.display()
        )
    }
}

impl std::error::Error for NotRunning {}

pub async fn send(
    name: &TenantName,
    method: Method,
    route: &str,
    body: Vec<u8>,
) -> anyhow::Result<Incoming> {
    let folder = socket::folder();
    let stream = match UnixStream::connect(socket::path_in(&folder, name)).await {
        Ok(stream) => stream,
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            bail!(NotRunning(name.to_string()))
        }
        Err(error) => bail!("cannot reach {name} in {}: {error}", folder.display()),
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::builder().method(method).uri(format!("{}{route}", api::ROOT));
    let request = request.header("host", "localhost").body(Full::<Bytes>::from(body))?;
    Ok(sender.send_request(request).await?.into_body())
}

async fn ask<T: DeserializeOwned>(
    name: &TenantName,
    method: Method,
    route: &str,
    body: Vec<u8>,
    patience: Duration,
) -> anyhow::Result<T> {
    let answer = async {
        let answer =
            Limited::new(send(name, method, route, body).await?, MAX_ANSWER).collect().await;
        anyhow::Ok(answer.map_err(|error| anyhow::anyhow!("{name} broke off: {error}"))?.to_bytes())
    };
    let late = |_| Ending::TimedOut.because(format!("{name} did not answer within {patience:?}"));
    let answer = tokio::time::timeout(patience, answer).await.map_err(late)??;
    if let Ok(causes) = serde_json::from_slice::<Vec<String>>(&answer) {
        bail!("{name} says: {}", causes.join(": "));
    }
    serde_json::from_slice(&answer).with_context(|| format!("cannot read the answer of {name}"))
}

pub async fn get<T: DeserializeOwned>(
    name: &TenantName,
    route: &str,
    patience: Duration,
) -> anyhow::Result<T> {
    ask(name, Method::GET, route, Vec::new(), patience).await
}

pub async fn set_policy(name: &TenantName, wish: &SetPolicy) -> anyhow::Result<Switched> {
    // The tenant's own timeout says more than ours, so it has to come first.
    let patience = Duration::from_millis(wish.timeout_ms.unwrap_or(api::DEFAULT_TIMEOUT_MS) + 5000);
    ask(name, Method::PUT, api::SET_POLICY, serde_json::to_vec(wish)?, patience).await
}

/// Returns once the tenant has ended. Its events last just as long as it does.
pub async fn stop(name: &TenantName) -> anyhow::Result<()> {
    let mut events = send(name, Method::GET, api::EVENTS, Vec::new()).await?;
    let refusal = send(name, Method::PUT, api::STOP, Vec::new()).await?.frame().await;
    ensure!(refusal.is_none(), "{name} does not know how to stop in order; send it SIGTERM");
    while let Some(Ok(_)) = events.frame().await {}
    Ok(())
}

/// Every tenant's status or failure, in order of name. Sockets that nobody listens on are left out.
pub async fn survey(
    patience: Duration,
) -> anyhow::Result<Vec<(TenantName, anyhow::Result<TenantStatus>)>> {
    let mut asking = JoinSet::new();
    for name in socket::names()? {
        asking.spawn(async move { (name.clone(), get(&name, api::STATUS, patience).await) });
    }
    let mut answers = asking.join_all().await;
    answers.retain(|(_, answer)| !answer.as_ref().is_err_and(anyhow::Error::is::<NotRunning>));
    answers.sort_by(|left, right| left.0.cmp(&right.0));
    Ok(answers)
}
