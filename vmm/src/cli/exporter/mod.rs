//! `ringfence exporter`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::Args;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::output::Output;
use crate::api::metrics::Survey;
use crate::config::Text;
use crate::process::outcome::Ending;
use crate::process::threads;

pub mod relay;
mod seats;

const LEAST_TOKEN: usize = 16;

/// Serve every tenant's figures to Prometheus, at /metrics
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence exporter --listen 127.0.0.1:9754")]
pub struct Exporter {
    /// The address and port. Give --token-file too before you leave loopback
    #[arg(long, default_value = "127.0.0.1:9754")]
    listen: SocketAddr,
    /// Serve only requests that have this file's text as their bearer token. It is read for each request
    #[arg(long, value_name = "PATH")]
    token_file: Option<PathBuf>,
    #[arg(skip)]
    survey: Survey,
}

impl Exporter {
    fn token(&self) -> anyhow::Result<Option<String>> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let read = || {
            let token = Text::read(path)?.content.trim().to_owned();
            ensure!(
                token.len() >= LEAST_TOKEN && token.chars().all(|it| it.is_ascii_graphic()),
                "a token needs at least {LEAST_TOKEN} ASCII characters, and no spaces"
            );
            Ok(Some(token))
        };
        read().with_context(|| format!("--token-file: {}", path.display()))
    }

    fn admits(&self, request: &Request<Incoming>) -> bool {
        let header = request.headers().get(AUTHORIZATION).and_then(|it| it.to_str().ok());
        let (scheme, given) = header.and_then(|it| it.split_once(' ')).unwrap_or_default();
        let is_given = |token: String| {
            scheme.eq_ignore_ascii_case("bearer")
                && token.as_bytes().ct_eq(given.trim().as_bytes()).into()
        };
        self.token().is_ok_and(|token| token.is_none_or(is_given))
    }

    async fn figures(&self) -> anyhow::Result<String> {
        match relay::named_socket() {
            Some(path) => relay::ask(&path).await,
            None => self.survey.metrics().await,
        }
    }

    async fn respond(&self, request: Request<Incoming>) -> hyper::http::Result<Response<String>> {
        let response =
            Response::builder().header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
        if !self.admits(&request) {
            let refusal = response.status(401).header(WWW_AUTHENTICATE, "Bearer");
            return refusal.body("give the exporter's token as a bearer token\n".into());
        }
        let (code, text) = match request.uri().path() {
            "/metrics" => self
                .figures()
                .await
                .map_or_else(|error| (500, format!("{error:#}\n")), |text| (200, text)),
            _ => (404, "the figures are at /metrics\n".into()),
        };
        response.status(code).body(text)
    }

    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        self.token()?;
        threads::runtime()?.block_on(async {
            let listener = TcpListener::bind(self.listen).await;
            let listener = listener.with_context(|| {
                format!("cannot listen on {}; give another --listen", self.listen)
            })?;
            let url = format!("http://{}/metrics", listener.local_addr()?);
            output.line(&serde_json::json!({ "url": url }), || format!("serving {url}"))?;
            let exporter = Arc::new(self);
            let converse = |stream| {
                let exporter = exporter.clone();
                async move {
                    let service = service_fn(|request| exporter.respond(request));
                    let mut http = http1::Builder::new();
                    http.timer(TokioTimer::new()).keep_alive(false);
                    http.serve_connection(TokioIo::new(stream), service).await
                }
            };
            let accept = async || listener.accept().await.map(|(it, peer)| (it, Some(peer.ip())));
            seats::serve(accept, converse).await
        })
    }
}
