//! The control API's routes. Each reads its request, calls the tenant, and writes the answer.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Method, Request, StatusCode};
use ringfence_backend::iommu::Outcome;
use serde_json::{Value, json};

use super::replies::{Reply, Response, body_of, from_json, no_content, with_error, with_json};
use super::{Server, saving, streams};
use crate::api;
use crate::process::threads::on_a_thread;
use crate::tenant::resizing::{self, VmResize};
use crate::tenant::{Failure, Tenant, plugging, power, switching};

const GETS: [&str; 8] = [
    api::STATUS,
    api::POLICIES,
    api::EVENTS,
    api::LOAD,
    api::LOG,
    api::CONSOLE,
    "vmm.ping",
    "vm.info",
];
const PUTS: [&str; 15] = [
    api::SNAPSHOT,
    api::MIGRATE,
    api::UPGRADE,
    api::ADD_DEVICE,
    api::REMOVE_DEVICE,
    api::SET_POLICY,
    api::STOP,
    api::PAUSE,
    api::RESUME,
    api::REBOOT,
    api::TYPE,
    api::RESIZE,
    "vm.resize",
    "vm.shutdown",
    "vmm.shutdown",
];

/// Attached to a response, this says how the tenant ends once the response is sent.
#[derive(Clone, Copy)]
pub enum Then {
    Stop,
    CutOff,
}

/// Runs work that may wait for the guest, which the control socket's own thread never does.
async fn call<T: Send + 'static>(
    tenant: &Arc<Tenant>,
    work: impl FnOnce(&Tenant) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let tenant = tenant.clone();
    let result = on_a_thread(move || work(&tenant)).await;
    result.map_err(|error| Failure::busy(format!("{error:#}")))?
}

pub async fn route(request: Request<Incoming>, server: &Server) -> Reply {
    let (path, tenant) = (request.uri().path().to_owned(), &server.tenant);
    let name = path.strip_prefix(api::ROOT).unwrap_or_default();
    let method = match () {
        _ if GETS.contains(&name) => Method::GET,
        _ if PUTS.contains(&name) => Method::PUT,
        _ => return Ok(with_error(StatusCode::NOT_FOUND, format!("there is no route {path}"))),
    };
    let (ok, done) = (|body: Value| with_json(StatusCode::OK, body), |()| no_content());
    match name {
        _ if request.method() != method => {
            Ok(with_error(StatusCode::METHOD_NOT_ALLOWED, format!("use {method}")))
        }
        api::STATUS => Ok(ok(json!(tenant.status()))),
        api::POLICIES => call(tenant, |it| Ok(json!(switching::usability(it)))).await.map(ok),
        api::LOAD => call(tenant, |it| Ok(json!(it.engine.iommu().load()))).await.map(ok),
        api::SET_POLICY => set_policy(&body_of(request).await?, tenant).await,
        api::SNAPSHOT | api::MIGRATE | api::UPGRADE => saving::begin(name, request, tenant).await,
        api::EVENTS => streams::events(server),
        api::LOG => streams::log(server, request.uri().query()),
        api::CONSOLE => streams::console(server),
        api::TYPE => streams::type_keys(tenant, &body_of(request).await?),
        api::PAUSE => call(tenant, power::pause).await.map(done),
        api::RESUME => call(tenant, power::resume).await.map(done),
        api::REBOOT => reboot(&body_of(request).await?, tenant).await.map(done),
        api::RESIZE => resize(&body_of(request).await?, tenant).await.map(done),
        api::ADD_DEVICE => add_device(&body_of(request).await?, tenant).await.map(done),
        api::REMOVE_DEVICE => remove_device(&body_of(request).await?, tenant).await.map(ok),
        "vm.resize" => resize_vm(&body_of(request).await?, tenant).await.map(done),
        "vmm.ping" => Ok(ok(ping())),
        "vm.info" => Ok(ok(info(tenant))),
        api::STOP => Ok(last_response(Then::Stop)),
        _ => Ok(last_response(Then::CutOff)),
    }
}

async fn set_policy(body: &[u8], tenant: &Arc<Tenant>) -> Reply {
    let wish = from_json(body)?;
    let switched = match call(tenant, move |it| switching::set_policy(it, &wish)).await {
        // No thread could be started, so nothing has changed.
        Err(Failure::Busy(reason)) => return Err(Failure::Refused(reason)),
        result => result?,
    };
    let code = match switched.outcome {
        Outcome::Done { .. } => StatusCode::OK,
        Outcome::TimedOut { .. } => StatusCode::GATEWAY_TIMEOUT,
        Outcome::Refused { .. } => StatusCode::CONFLICT,
    };
    Ok(with_json(code, switched))
}

async fn reboot(body: &[u8], tenant: &Arc<Tenant>) -> Result<(), Failure> {
    let api::Reboot { force } = if body.is_empty() { Default::default() } else { from_json(body)? };
    call(tenant, move |it| power::reboot(it, force)).await
}

fn timeout_of(milliseconds: Option<u64>) -> Result<Duration, Failure> {
    match milliseconds.unwrap_or(api::DEFAULT_TIMEOUT_MS) {
        milliseconds @ ..=api::MAX_TIMEOUT_MS => Ok(Duration::from_millis(milliseconds)),
        _ => Err(Failure::bad_request("the timeout is over an hour")),
    }
}

async fn add_device(body: &[u8], tenant: &Arc<Tenant>) -> Result<(), Failure> {
    let api::AddDevice { device, taken_as } = from_json(body)?;
    call(tenant, move |it| plugging::add(it, &device, taken_as.as_deref())).await
}

async fn remove_device(body: &[u8], tenant: &Arc<Tenant>) -> Result<Value, Failure> {
    let api::RemoveDevice { device, timeout_ms } = from_json(body)?;
    let timeout = timeout_of(timeout_ms)?;
    let host_address = call(tenant, move |it| plugging::remove(it, &device, timeout)).await?;
    Ok(json!(api::Removed { host_address }))
}

async fn resize(body: &[u8], tenant: &Arc<Tenant>) -> Result<(), Failure> {
    let api::Resize { size_bytes, timeout_ms } = from_json(body)?;
    let timeout = timeout_of(timeout_ms)?;
    call(tenant, move |it| resizing::resize(it, size_bytes, timeout)).await
}

async fn resize_vm(body: &[u8], tenant: &Arc<Tenant>) -> Result<(), Failure> {
    let wish @ VmResize { desired_balloon: Some(_), desired_ram: None, desired_vcpus: None } =
        from_json(body)?
    else {
        return Err(Failure::bad_request(
            "this socket takes only desired_balloon; RAM and vCPUs are added through --api-socket",
        ));
    };
    call(tenant, move |Tenant { engine, .. }| {
        resizing::resize_vm(&engine.iommu(), engine.memory_bytes(), wish, |_| true)
    })
    .await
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
        "state": match status.memory_bytes {
            0 => "Created",
            _ if tenant.life.is_still() => "Paused",
            _ => "Running",
        },
        "memory_actual_size": status.memory_bytes.saturating_sub(status.protection.balloon.as_ref().map_or(0, |it| it.held_bytes)),
        "config": {
            "cpus": { "boot_vcpus": status.vcpus, "max_vcpus": status.vcpus },
            "memory": { "size": status.memory_bytes },
            "devices": devices,
        },
    })
}

fn last_response(then: Then) -> Response {
    let mut response = no_content();
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response.extensions_mut().insert(then);
    response
}
