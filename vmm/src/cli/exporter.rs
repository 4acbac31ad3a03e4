//! `ringfence exporter`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::output::Output;
use crate::api::{client, metrics};
use crate::process::outcome::Ending;
use crate::process::threads;

const MAX_CLIENTS: usize = 16;
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

/// Serve every tenant's figures to Prometheus, at /metrics
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence exporter --listen 127.0.0.1:9754")]
pub struct Exporter {
    /// The address and port. It has no authentication, so think before you leave loopback
    #[arg(long, default_value = "127.0.0.1:9754")]
    listen: SocketAddr,
}

async fn respond(request: Request<Incoming>) -> hyper::http::Result<Response<String>> {
    let (code, text) = match request.uri().path() {
        "/metrics" => match client::survey(client::PATIENCE_AMONG_MANY)
            .await
            .and_then(|it| metrics::render(&it))
        {
            Ok(text) => (200, text),
            Err(error) => (500, format!("{error:#}\n")),
        },
        _ => (404, "the figures are at /metrics\n".into()),
    };
    Response::builder()
        .status(code)
        .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
        .body(text)
}

impl Exporter {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        threads::runtime()?.block_on(async {
            let listener = TcpListener::bind(self.listen).await;
            let listener = listener.with_context(|| {
                format!("cannot listen on {}; give another --listen", self.listen)
            })?;
            let url = format!("http://{}/metrics", listener.local_addr()?);
            output.line(&serde_json::json!({ "url": url }), || format!("serving {url}"))?;
            let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
            loop {
                let seat = seats.clone().acquire_owned().await?;
                let Ok((stream, _)) = listener.accept().await else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                tokio::spawn(async move {
                    let mut http = http1::Builder::new();
                    let connection = http
                        .timer(TokioTimer::new())
                        .keep_alive(false)
                        .serve_connection(TokioIo::new(stream), service_fn(respond));
                    // A client's failure is its own.
                    let _ = tokio::time::timeout(CLIENT_PATIENCE, connection).await;
                    drop(seat);
                });
            }
        })
    }
}
