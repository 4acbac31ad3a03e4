//! The control plane's thread: it answers the socket, and runs the tenant's own tasks.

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

use super::replies::with_failure;
use super::routes::{self, Then};
use super::streams::{Seat, Streams};
use crate::process::{Socket, threads};
use crate::tenant::Tenant;

const MAX_CLIENTS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Server {
    pub(super) tenant: Arc<Tenant>,
    pub(super) streams: Arc<Streams>,
}

impl Server {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        Self { tenant, streams: Arc::default() }
    }

    /// Serves until the process ends.
    pub fn start(&self, socket: &Socket) -> anyhow::Result<()> {
        let start = |server: Self| {
            let runtime = threads::runtime()?;
            let context = runtime.enter();
            server.tenant.start()?;
            socket.listener.set_nonblocking(true)?;
            let listener = UnixListener::from_std(socket.listener.try_clone()?)?;
            drop(context);
            let thread = thread::Builder::new().name("control".into());
            thread.spawn(move || runtime.block_on(accept(listener, server)))
        };
        start(self.clone()).map(drop).context("cannot start the control socket")
    }

    /// Waits a moment for the clients of streams to get the tenant's last events and output.
    pub fn finish(&self) {
        self.streams.finish();
    }
}

async fn accept(listener: UnixListener, server: Server) {
    let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
    let mut takes_clients = server.tenant.takes_clients.subscribe();
    while let Ok(seat) = seats.clone().acquire_owned().await {
        // The tenant has the sender, so neither wait can fail.
        let _ = takes_clients.wait_for(|it| *it).await;
        let accepted = tokio::select! {
            biased;
            _ = takes_clients.wait_for(|it| !it) => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) => {
                let server = server.clone();
                tokio::spawn(
                    async move { converse(stream, &server, Some(Seat(seat.into()))).await },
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
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    server: &Server,
    seat: Option<Seat>,
) {
    let (then, seat) = (&OnceLock::new(), &Mutex::new(seat.map(|it| it.0)));
    let service = service_fn(|request| async move {
        let mut response = routes::route(request, server).await.unwrap_or_else(with_failure);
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
    if let Err(error) = http.serve_connection(TokioIo::new(stream), service).with_upgrades().await {
        log::debug!("a control client failed: {error}");
    }
    match then.get() {
        Some(Then::Stop) => server.tenant.begin_stop(),
        Some(Then::CutOff) => server.tenant.cut_off().await,
        None => {}
    }
}
