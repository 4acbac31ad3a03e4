//! The control plane's thread: it answers the socket, and turns signals into a stop.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use super::{STATUS_ROUTE, Socket, Tenant};

const MAX_CLIENTS: usize = 64;
const STOP_PATIENCE: Duration = Duration::from_secs(20);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves until the process ends.
pub fn serve(socket: &Socket, tenant: Tenant) -> anyhow::Result<()> {
    let tenant = Arc::new(tenant);
    let start = || {
        let runtime = super::runtime()?;
        let context = runtime.enter();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signals, tenant) = (signal(kind)?, tenant.clone());
            runtime.spawn(async move {
                signals.recv().await;
                tenant.engine.stop();
                tokio::time::sleep(STOP_PATIENCE).await;
                // The end of the process ends the guest and its DMA, whatever is stuck.
                log::error!("the tenant did not stop within {STOP_PATIENCE:?}, and is cut off");
                std::process::exit(1);
            });
        }
        runtime.spawn(watch_for_frontend(tenant.clone()));
        socket.listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(socket.listener.try_clone()?)?;
        drop(context);
        let thread = thread::Builder::new().name("control".into());
        thread.spawn(move || runtime.block_on(accept(listener, tenant)))
    };
    start().map(drop).context("cannot start the control socket")
}

/// Says once for each boot that the guest's driver is overdue.
async fn watch_for_frontend(tenant: Arc<Tenant>) {
    let mut reported = false;
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let overdue = tenant.engine.iommu().driver_overdue();
        if let Some(reason) = overdue.filter(|_| !reported) {
            log::warn!("DMA stays blocked: {reason}");
        }
        reported = overdue.is_some();
    }
}

async fn accept(listener: UnixListener, tenant: Arc<Tenant>) {
    let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let tenant = tenant.clone();
                tokio::spawn(async move {
                    converse(stream, &tenant).await;
                    drop(seat);
                });
            }
            Err(error) => {
                log::warn!("the control socket cannot accept a client: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn converse(stream: UnixStream, tenant: &Tenant) {
    let service = service_fn(|request| async move { Ok::<_, Infallible>(route(&request, tenant)) });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).half_close(true);
    if let Err(error) = http.serve_connection(TokioIo::new(stream), service).await {
        log::debug!("a control client failed: {error}");
    }
}

fn route(request: &Request<Incoming>, tenant: &Tenant) -> Response<Full<Bytes>> {
    // As in cloud-hypervisor, an error is a list of causes.
    let (code, body) = match (request.method(), request.uri().path()) {
        (&Method::GET, STATUS_ROUTE) => (StatusCode::OK, json!(tenant.status())),
        (_, STATUS_ROUTE) => (StatusCode::METHOD_NOT_ALLOWED, json!(["use GET"])),
        (_, path) => (StatusCode::NOT_FOUND, json!([format!("there is no route {path}")])),
    };
    let mut response = Response::new(body.to_string().into());
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
