//! The control plane's thread: it answers the socket, and turns signals into a stop.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use hyper::ext::ReasonPhrase;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixListener;
use tokio::sync::Semaphore;

use super::replies::Failure;
use super::routes::{self, Then};
use super::streams::Seat;
use super::{Socket, Tenant, stop, upkeep, usage};
use crate::signals;

const MAX_CLIENTS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves until the process ends.
pub fn serve(socket: &Socket, tenant: Tenant) -> anyhow::Result<Arc<Tenant>> {
    let tenant = Arc::new(tenant);
    let start = |tenant: Arc<Tenant>| {
        let runtime = super::runtime()?;
        let context = runtime.enter();
        stop::stop_on_signals(&tenant)?;
        // A guest that has yet to boot has nothing to lose, and would not hear its button.
        if signals::has_come() {
            tenant.engine.stop();
        }
        signals::release();
        upkeep::start(&tenant)?;
        usage::start(tenant.clone())?;
        socket.listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(socket.listener.try_clone()?)?;
        drop(context);
        let thread = thread::Builder::new().name("control".into());
        thread.spawn(move || runtime.block_on(accept(listener, tenant)))
    };
    start(tenant.clone()).map(|_| tenant).context("cannot start the control socket")
}

async fn accept(listener: UnixListener, tenant: Arc<Tenant>) {
    let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let tenant = tenant.clone();
                tokio::spawn(
                    async move { converse(stream, &tenant, Some(Seat(seat.into()))).await },
                );
            }
            Err(error) => {
                log::warn!("the control socket cannot accept a client: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

pub(super) async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    tenant: &Arc<Tenant>,
    seat: Option<Seat>,
) {
    let (then, seat) = (&OnceLock::new(), &Mutex::new(seat.map(|it| it.0)));
    let service = service_fn(|request| async move {
        let mut response =
            routes::route(request, tenant.clone()).await.unwrap_or_else(Failure::into_response);
        if let Some(Seat(of_stream)) = response.extensions_mut().remove() {
            *seat.lock() = Some(of_stream);
        }
        // cloud-hypervisor's clients take the rest of the status line for the code.
        response.extensions_mut().insert(ReasonPhrase::from_static(b""));
        response.extensions().get::<Then>().map(|it| then.get_or_init(|| *it));
        Ok::<_, Infallible>(response)
    });
    let mut http = http1::Builder::new();
    // cloud-hypervisor's clients look for Content-Length in just that spelling.
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).title_case_headers(true);
    if let Err(error) = http.serve_connection(TokioIo::new(stream), service).await {
        log::debug!("a control client failed: {error}");
    }
    match then.get() {
        Some(Then::Stop) => tenant.begin_stop(),
        Some(Then::CutOff) => tenant.cut_off().await,
        None => {}
    }
}
