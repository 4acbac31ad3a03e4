//! The real cloud-hypervisor's API socket, as its only client.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::Value;

use super::http::{Request, Response, Stream};

pub const ROOT: &str = "/api/v1/";
/// For cloud-hypervisor to make its socket.
const START_PATIENCE: Duration = Duration::from_secs(30);

pub struct Upstream {
    pub path: PathBuf,
    started: Instant,
}

impl Upstream {
    pub fn new(path: PathBuf) -> Self {
        Self { path, started: Instant::now() }
    }

    pub fn forward(&self, request: &Request) -> anyhow::Result<Response> {
        let socket = loop {
            match UnixStream::connect(&self.path) {
                Err(_) if self.started.elapsed() < START_PATIENCE => {
                    thread::sleep(Duration::from_millis(2));
                }
                result => break result.context("cannot reach cloud-hypervisor")?,
            }
        };
        let mut stream = Stream::new(socket);
        stream.send_request(request).context("cannot reach cloud-hypervisor")?;
        stream.read_response().context("cloud-hypervisor did not answer")
    }

    pub fn call(
        &self,
        method: &str,
        action: &str,
        body: Option<Value>,
    ) -> anyhow::Result<Response> {
        let body = body.map_or(Vec::new(), |body| body.to_string().into());
        let (method, target) = (method.into(), format!("{ROOT}{action}"));
        self.forward(&Request { method, target, body, ..Default::default() })
    }
}
