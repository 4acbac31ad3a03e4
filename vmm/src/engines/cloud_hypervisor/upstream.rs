//! The real cloud-hypervisor's API socket, as its only client.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::Value;

use super::http::{Request, Response, Stream};

pub const ROOT: &str = "/api/v1/";
/// How long cloud-hypervisor may take to make its socket.
const START_PATIENCE: Duration = Duration::from_secs(30);
const BRIEF_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Upstream {
    pub path: PathBuf,
    /// A socket that is not there is waited for until this time.
    expected_by: Instant,
    /// How long an answer may take. `None` sets no limit.
    patience: Option<Duration>,
}

impl Upstream {
    pub fn new(path: PathBuf) -> Self {
        Self { path, expected_by: Instant::now() + START_PATIENCE, patience: None }
    }

    /// The socket of a cloud-hypervisor that someone else starts. It may never appear.
    pub fn of_another(path: PathBuf) -> Self {
        Self { path, expected_by: Instant::now(), patience: None }
    }

    /// The same VMM, for questions that wait only so long.
    pub fn within(&self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..Self::of_another(self.path.clone()) }
    }

    pub fn briefly(&self) -> Self {
        self.within(BRIEF_PATIENCE)
    }

    /// Whether a call without a body was carried out.
    pub fn does(&self, action: &str) -> bool {
        self.carry_out(action).is_ok()
    }

    /// The answer to a question, which is null while there is no VM.
    pub fn ask(&self, question: &str) -> anyhow::Result<Value> {
        let response = self.call("GET", question, None)?;
        Ok(if response.is_success() {
            serde_json::from_slice(&response.body)?
        } else {
            Value::Null
        })
    }

    pub fn info(&self) -> anyhow::Result<Value> {
        self.ask("vm.info")
    }

    /// Makes a call without a body, and fails with cloud-hypervisor's reason.
    pub fn carry_out(&self, action: &str) -> anyhow::Result<()> {
        self.call("PUT", action, None)?.into_result()
    }

    pub fn has_guest(&self) -> bool {
        self.info().is_ok_and(|info| info["state"] == "Running" || info["state"] == "Paused")
    }

    pub fn is(&self, state: &str) -> bool {
        self.info().is_ok_and(|info| info["state"] == state)
    }

    /// Returns whether there may still be a guest. A paused one cannot power off.
    pub fn press_power_button(&self, may_resume: bool) -> bool {
        let Ok(info) = self.info() else { return true };
        let state = &info["state"];
        if *state == "Running" || *state == "Paused" && may_resume && self.does("vm.resume") {
            self.does("vm.power-button");
        }
        *state == "Running" || *state == "Paused"
    }

    pub fn forward(&self, request: &Request) -> anyhow::Result<Response> {
        let socket = loop {
            match UnixStream::connect(&self.path) {
                Err(_) if Instant::now() < self.expected_by => {
                    thread::sleep(Duration::from_millis(1));
                }
                result => break result.context("cannot reach cloud-hypervisor")?,
            }
        };
        if self.patience.is_some() {
            socket.set_read_timeout(self.patience)?;
        }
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
