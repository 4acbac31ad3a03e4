//! The control API's routes, and those of them that only describe the tenant.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};

use super::replies::{Failure, Reply, Response, body_of, no_content, on_a_thread, with_json};
use super::{Tenant, api, power, resizing, streams, switching};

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
const PUTS: [&str; 10] = [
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

/// In a response: how the tenant ends once it is sent.
#[derive(Clone, Copy)]
pub enum Then {
    Stop,
    CutOff,
}

pub async fn route(request: Request<Incoming>, tenant: Arc<Tenant>) -> Reply {
    let path = request.uri().path().to_owned();
    let name = path.strip_prefix(api::ROOT).unwrap_or_default();
    let method = match () {
        _ if GETS.contains(&name) => Method::GET,
        _ if PUTS.contains(&name) => Method::PUT,
        _ => return Err(Failure(StatusCode::NOT_FOUND, format!("there is no route {path}"))),
    };
    let ok = |body: Value| Ok(with_json(StatusCode::OK, body));
    match name {
        _ if request.method() != method => {
            Err(Failure(StatusCode::METHOD_NOT_ALLOWED, format!("use {method}")))
        }
        api::STATUS => ok(json!(tenant.status())),
        api::POLICIES => ok(on_a_thread(move || json!(switching::usability(&tenant))).await?),
        api::LOAD => ok(on_a_thread(move || json!(tenant.engine.iommu().load())).await?),
        api::SET_POLICY => switching::set_policy(&body_of(request).await?, tenant).await,
        api::EVENTS => streams::events(tenant),
        api::LOG => streams::log(tenant, request.uri().query()),
        api::CONSOLE => streams::console(tenant),
        api::TYPE => streams::type_keys(&tenant, &body_of(request).await?),
        api::PAUSE => power::pause(&tenant).await,
        api::RESUME => power::resume(tenant).await,
        api::REBOOT => power::reboot(&body_of(request).await?, tenant).await,
        api::RESIZE => resizing::resize(&body_of(request).await?, tenant).await,
        "vm.resize" => resizing::resize_vm(&body_of(request).await?, tenant).await,
        "vmm.ping" => ok(ping()),
        "vm.info" => ok(info(&tenant)),
        api::STOP => Ok(last_response(Then::Stop)),
        _ => Ok(last_response(Then::CutOff)),
    }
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
