//! Asks running tenants.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use ringfence_backend::iommu::events::{Event, Record};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use crate::api::{self, End, SetPolicy, Switched, TenantStatus};
use crate::process::outcome::Ending;
use crate::process::{TenantName, socket};
use crate::tenant::snapshot::{FramesIn, Link};

/// How long a command waits for one tenant, and for each of many, where one that hangs must not hold up the rest.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const PATIENCE_AMONG_MANY: Duration = Duration::from_millis(700);
const MAX_ANSWER: usize = 16 << 20;
const MAX_LINE: usize = 64 << 10;
const GLANCE: Duration = Duration::from_millis(100);

/// An error of a request that may work a little later.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Busy(String);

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

async fn send(
    name: &TenantName,
    method: Method,
    route: &str,
    body: Vec<u8>,
) -> anyhow::Result<Response<Incoming>> {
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
    tokio::spawn(connection.with_upgrades());
    let request = Request::builder().method(method).uri(format!("{}{route}", api::ROOT));
    let request = match route {
        api::SNAPSHOT | api::MIGRATE | api::UPGRADE => {
            request.header(CONNECTION, "upgrade").header(UPGRADE, api::SNAPSHOT_PROTOCOL)
        }
        _ => request,
    };
    let request = request.header("host", "localhost").body(Full::<Bytes>::from(body))?;
    sender.send_request(request).await.with_context(|| format!("{name} broke off"))
}

async fn whole(name: &TenantName, body: Incoming) -> anyhow::Result<Bytes> {
    let body = Limited::new(body, MAX_ANSWER).collect().await;
    Ok(body.map_err(|error| anyhow!("{name} broke off: {error}"))?.to_bytes())
}

fn failure(name: &TenantName, code: StatusCode, body: &[u8]) -> Option<anyhow::Error> {
    let reason =
        format!("{name} says: {}", serde_json::from_slice::<Vec<String>>(body).ok()?.join(": "));
    Some(match code {
        StatusCode::CONFLICT => Ending::Refused.because(reason),
        StatusCode::GATEWAY_TIMEOUT => Ending::TimedOut.because(reason),
        StatusCode::SERVICE_UNAVAILABLE => anyhow!(Busy(reason)),
        _ => anyhow!(reason),
    })
}

async fn within<T>(
    name: &TenantName,
    patience: Duration,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let late = |_| Ending::TimedOut.because(format!("{name} did not answer within {patience:?}"));
    tokio::time::timeout(patience, work).await.map_err(late)?
}

/// Returns the answer's body.
pub async fn call(
    name: &TenantName,
    method: Method,
    route: &str,
    body: Vec<u8>,
    patience: Duration,
) -> anyhow::Result<Bytes> {
    within(name, patience, async {
        let response = send(name, method, route, body).await?;
        let (code, body) = (response.status(), whole(name, response.into_body()).await?);
        // A switch that fails has an answer of its own.
        (!code.is_success()).then(|| failure(name, code, &body)).flatten().map_or(Ok(body), Err)
    })
    .await
}

pub async fn ask<T: DeserializeOwned>(
    name: &TenantName,
    method: Method,
    route: &str,
    body: Vec<u8>,
    patience: Duration,
) -> anyhow::Result<T> {
    let answer = call(name, method, route, body, patience).await?;
    serde_json::from_slice(&answer).with_context(|| format!("cannot read the answer of {name}"))
}

/// A stream lasts just as long as its tenant does.
pub struct Stream {
    body: Incoming,
    pending: Vec<u8>,
}

impl Stream {
    pub async fn open(name: &TenantName, route: &str) -> anyhow::Result<Self> {
        within(name, PATIENCE, async {
            let response = send(name, Method::GET, route, Vec::new()).await?;
            let (code, body) = (response.status(), response.into_body());
            if !code.is_success() {
                return Err(failure(name, code, &whole(name, body).await?)
                    .unwrap_or(anyhow!("{name} says {code}")));
            }
            Ok(Self { body, pending: Vec::new() })
        })
        .await
    }

    pub async fn next(&mut self) -> Option<Bytes> {
        Some(self.body.frame().await?.ok()?.into_data().unwrap_or_default())
    }

    /// Any number of whole lines.
    pub async fn next_lines(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        anyhow::ensure!(self.pending.len() < MAX_LINE, "a tenant sent a line without an end");
        let Some(piece) = self.next().await else { return Ok(None) };
        self.pending.extend(piece);
        let whole = self.pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        Ok(Some(self.pending.drain(..whole).collect()))
    }

    /// Finds the first event on this stream for which `pick` has a value.
    pub async fn find<T>(
        &mut self,
        pick: impl Fn(Record) -> Option<T>,
    ) -> anyhow::Result<Option<T>> {
        while let Some(lines) = self.next_lines().await? {
            let records = lines.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice);
            if let Some(found) = records.filter_map(&pick).next() {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Reads this stream of events until the tenant's process has gone. Returns `None` if that has said
    /// nothing of the tenant's end, because it was killed or has a successor.
    pub async fn await_exit(mut self) -> anyhow::Result<Option<End>> {
        let end_in = |record: Record| match record.event {
            Event::Ended { exit_code, reason } => Some(End { exit_code, reason }),
            _ => None,
        };
        let end = self.find(end_in).await?;
        while self.next().await.is_some() {}
        Ok(end)
    }

    /// The same until the tenant itself has ended.
    pub async fn await_end(mut self, name: &TenantName) -> anyhow::Result<End> {
        loop {
            if let Some(end) = self.await_exit().await? {
                return Ok(end);
            }
            let Ok(of_successor) = Self::open(name, api::EVENTS).await else {
                return Ok(End::unannounced());
            };
            self = of_successor;
        }
    }
}

/// Has the tenant begin a snapshot or a move. Returns the connection, and what the tenant sends on it.
pub async fn begin(
    name: &TenantName,
    route: &str,
    body: Vec<u8>,
) -> anyhow::Result<(Link, FramesIn)> {
    within(name, PATIENCE, async {
        let response = send(name, Method::PUT, route, body).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(Ending::Refused.because(format!(
                "{name} runs a ringfence that is too old for this, and has to be restarted"
            )));
        }
        let (socket, first) = super::saving::bare_socket(hyper::upgrade::on(response)).await?;
        let link = Link::new(socket)?;
        // The tenant has its own limits, and knows what it waits for.
        link.wait_without_limit();
        Ok((link.clone(), link.frames_in(first)))
    })
    .await
}

/// Waits for as long as the guest is too far behind.
pub async fn type_keys(name: &TenantName, keys: &[u8]) -> anyhow::Result<()> {
    loop {
        match call(name, Method::PUT, api::TYPE, keys.into(), PATIENCE).await {
            Err(error) if error.is::<Busy>() => tokio::time::sleep(GLANCE).await,
            result => return result.map(drop),
        }
    }
}

pub async fn get<T: DeserializeOwned>(
    name: &TenantName,
    route: &str,
    patience: Duration,
) -> anyhow::Result<T> {
    ask(name, Method::GET, route, Vec::new(), patience).await
}

/// If a request has failed because its tenant has ended, this finds the answer in what the tenant has left.
pub fn or_after_end<T>(
    name: &TenantName,
    answer: anyhow::Result<T>,
    left: impl FnOnce(&TenantName) -> Option<T>,
) -> anyhow::Result<T> {
    answer.or_else(|error| (!socket::is_running(name)).then(|| left(name)).flatten().ok_or(error))
}

pub async fn set_policy(name: &TenantName, wish: &SetPolicy) -> anyhow::Result<Switched> {
    // The tenant's own timeout says more than ours, so it has to come first.
    let patience = Duration::from_millis(wish.timeout_ms.unwrap_or(api::DEFAULT_TIMEOUT_MS) + 5000);
    ask(name, Method::PUT, api::SET_POLICY, serde_json::to_vec(wish)?, patience).await
}

/// Returns once the tenant has ended.
pub async fn stop(name: &TenantName) -> anyhow::Result<End> {
    let events = match Stream::open(name, api::EVENTS).await {
        Err(error) if !error.is::<Busy>() => return Err(error),
        events => events,
    };
    call(name, Method::PUT, api::STOP, Vec::new(), PATIENCE).await?;
    match events {
        Ok(events) => events.await_end(name).await,
        Err(busy) => {
            while socket::is_running(name) {
                tokio::time::sleep(GLANCE).await;
            }
            Err(busy.context(format!("{name} has ended, but this command could not hear how")))
        }
    }
}

/// Every tenant's status or failure, in order of name. Sockets that nobody listens on are left out.
pub async fn survey(
    patience: Duration,
) -> anyhow::Result<Vec<(TenantName, anyhow::Result<TenantStatus>)>> {
    survey_by_prefix("", patience).await
}

/// The same for the tenants whose names start so.
pub async fn survey_by_prefix(
    prefix: &str,
    patience: Duration,
) -> anyhow::Result<Vec<(TenantName, anyhow::Result<TenantStatus>)>> {
    let mut asking = JoinSet::new();
    for name in socket::names()?.into_iter().filter(|it| it.to_string().starts_with(prefix)) {
        asking.spawn(async move { (name.clone(), get(&name, api::STATUS, patience).await) });
    }
    let mut answers = asking.join_all().await;
    answers.retain(|(_, answer)| !answer.as_ref().is_err_and(anyhow::Error::is::<NotRunning>));
    answers.sort_by(|left, right| left.0.cmp(&right.0));
    Ok(answers)
}
