//! What each route of the control API does.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use http_body_util::channel::Channel;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, StatusCode};
use ringfence_backend::iommu::Outcome;
use ringfence_policies::{POLICIES, Policy};
use serde::Serialize;
use serde_json::{Value, json};

use super::Tenant;
use super::api::{self, SetPolicy, Switched, Usability};

const MAX_BODY: usize = 64 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(30);
const EVENT_PAUSE: Duration = Duration::from_millis(100);

pub type Response = hyper::Response<BoxBody<Bytes, std::convert::Infallible>>;

/// In a response: how the tenant ends once it is sent.
#[derive(Clone, Copy)]
pub enum Then {
    Stop,
    CutOff,
}

fn with_json(code: StatusCode, body: impl Serialize) -> Response {
    let mut response = Response::new(Full::from(json!(body).to_string()).boxed());
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// As in cloud-hypervisor, an error is a list of causes.
fn error(code: StatusCode, cause: impl ToString) -> Response {
    with_json(code, [cause.to_string()])
}

pub async fn route(request: Request<Incoming>, tenant: Arc<Tenant>) -> Response {
    let path = request.uri().path().to_owned();
    let name = path.strip_prefix(api::ROOT).unwrap_or_default();
    let method = match name {
        api::STATUS | api::POLICIES | api::EVENTS | "vmm.ping" | "vm.info" => Method::GET,
        api::SET_POLICY | api::STOP | "vm.shutdown" | "vmm.shutdown" => Method::PUT,
        _ => return error(StatusCode::NOT_FOUND, format!("there is no route {path}")),
    };
    match name {
        _ if request.method() != method => {
            error(StatusCode::METHOD_NOT_ALLOWED, format!("use {method}"))
        }
        api::STATUS => with_json(StatusCode::OK, tenant.status()),
        api::POLICIES => match policies(&tenant).await {
            Ok(policies) => with_json(StatusCode::OK, policies),
            Err(cause) => error(StatusCode::SERVICE_UNAVAILABLE, cause),
        },
        api::EVENTS => events(tenant),
        api::SET_POLICY => set_policy(request, &tenant)
            .await
            .unwrap_or_else(|it| error(StatusCode::BAD_REQUEST, it)),
        "vmm.ping" => with_json(StatusCode::OK, ping()),
        "vm.info" => with_json(StatusCode::OK, info(&tenant)),
        api::STOP => last_response(Then::Stop),
        _ => last_response(Then::CutOff),
    }
}

/// For what may wait behind a request of the guest, which the control plane never does.
/// Not on the runtime's own pool, which panics if it cannot start a thread.
async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, String> {
    let (sender, result) = tokio::sync::oneshot::channel();
    let started = thread::Builder::new().name("switch".into()).spawn(|| _ = sender.send(work()));
    started.map_err(|error| format!("cannot start a thread: {error}"))?;
    result.await.map_err(|error| error.to_string())
}

async fn policies(tenant: &Tenant) -> Result<Vec<Usability>, String> {
    let iommu = tenant.engine.iommu();
    let usability = move |definition| {
        let policy = Policy::new(definition);
        let forecast = iommu.forecast(&policy).map_err(|refusal| refusal.to_string());
        let (policy, usable) = (policy.to_string(), forecast.is_ok());
        Usability { policy, usable, switch: forecast.clone().ok(), reason: forecast.err() }
    };
    on_a_thread(|| POLICIES.iter().copied().map(usability).collect()).await
}

async fn set_policy(request: Request<Incoming>, tenant: &Tenant) -> anyhow::Result<Response> {
    let body =
        tokio::time::timeout(BODY_PATIENCE, Limited::new(request.into_body(), MAX_BODY).collect());
    let body = body.await?.map_err(|error| anyhow::anyhow!("cannot read the body: {error}"))?;
    let wish: SetPolicy = serde_json::from_slice(&body.to_bytes())?;
    let timeout = wish.timeout_ms.unwrap_or(api::DEFAULT_TIMEOUT_MS);
    anyhow::ensure!(
        (1..=api::MAX_TIMEOUT_MS).contains(&timeout),
        "timeout_ms must be from 1 to {}",
        api::MAX_TIMEOUT_MS
    );
    let (policy, iommu) = (wish.policy.parse::<Policy>()?, tenant.engine.iommu());
    let (from, to) = (iommu.policy().to_string(), policy.to_string());

    let attempt = move || match wish.dry_run.then(|| iommu.forecast(&policy)) {
        None => (None, iommu.switch(policy, Duration::from_millis(timeout))),
        Some(Ok(way)) => (Some(way), Outcome::Done { pause_ms: 0, kept_in_place: 0 }),
        Some(Err(refusal)) => (None, Outcome::Refused { reason: refusal.to_string() }),
    };
    let (switch, outcome) =
        on_a_thread(attempt).await.unwrap_or_else(|reason| (None, Outcome::Refused { reason }));
    let code = match outcome {
        Outcome::Done { .. } => StatusCode::OK,
        Outcome::TimedOut { .. } => StatusCode::GATEWAY_TIMEOUT,
        Outcome::Refused { .. } => StatusCode::CONFLICT,
    };
    Ok(with_json(code, Switched { from, to, switch, outcome }))
}

/// The events that are still kept, and then each new one, as lines of JSON.
fn events(tenant: Arc<Tenant>) -> Response {
    let (mut sender, body) = Channel::<Bytes>::new(1);
    tokio::spawn(async move {
        let (mut iommu, mut last) = (tenant.engine.iommu(), 0);
        loop {
            // A fleet engine's next VM has an IOMMU of its own.
            if !Arc::ptr_eq(&iommu, &tenant.engine.iommu()) {
                (iommu, last) = (tenant.engine.iommu(), 0);
            }
            let mut lines = String::new();
            for record in iommu.events_after(last) {
                let mut event = json!(record);
                event["tenant"] = tenant.name.to_string().into();
                (lines, last) = (format!("{lines}{event}\n"), record.sequence);
            }
            // Nothing is sent for no lines, but it fails if the client has left.
            if sender.send_data(lines.into()).await.is_err() {
                return;
            }
            tokio::time::sleep(EVENT_PAUSE).await;
        }
    });
    let mut response = Response::new(body.boxed());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-ndjson"));
    response
}

fn ping() -> Value {
    let version = env!("CARGO_PKG_VERSION");
    json!({ "build_version": format!("ringfence {version}"), "version": version, "pid": std::process::id(), "features": [] })
}

fn info(tenant: &Tenant) -> Value {
    let status = tenant.status();
    let device = |address| json!({ "path": format!("/sys/bus/pci/devices/{address}") });
    let devices: Value =
        status.protection.devices.iter().map(|it| device(&it.host_address)).collect();
    json!({
        "state": if status.memory_bytes > 0 { "Running" } else { "Created" },
        "memory_actual_size": status.memory_bytes,
        "config": {
            "cpus": { "boot_vcpus": status.vcpus, "max_vcpus": status.vcpus },
            "memory": { "size": status.memory_bytes },
            "devices": devices,
        },
    })
}

fn last_response(then: Then) -> Response {
    let mut response = Response::new(Empty::new().boxed());
    *response.status_mut() = StatusCode::NO_CONTENT;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response.extensions_mut().insert(then);
    response
}
