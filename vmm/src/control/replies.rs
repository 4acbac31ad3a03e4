//! What all routes share: bodies, errors, and work that may block.

use std::thread;
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, StatusCode};
use serde::Serialize;
use serde_json::json;

const MAX_BODY: usize = 64 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(30);

pub type Body = BoxBody<Bytes, std::convert::Infallible>;
pub type Response = hyper::Response<Body>;
pub type Reply = Result<Response, Failure>;

pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn bad_request(cause: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, cause.to_string())
    }

    /// Nothing was changed.
    pub fn refusal(cause: impl ToString) -> Self {
        Self(StatusCode::CONFLICT, cause.to_string())
    }

    pub fn busy(cause: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, cause.to_string())
    }

    pub fn late(cause: impl ToString) -> Self {
        Self(StatusCode::GATEWAY_TIMEOUT, cause.to_string())
    }

    /// As in cloud-hypervisor, an error is a list of causes.
    pub fn into_response(self) -> Response {
        with_json(self.0, [self.1])
    }
}

pub fn with_body(kind: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

pub fn with_json(code: StatusCode, body: impl Serialize) -> Response {
    let mut response = with_body("application/json", Full::from(json!(body).to_string()).boxed());
    *response.status_mut() = code;
    response
}

pub fn no_content() -> Response {
    let mut response = Response::new(Empty::new().boxed());
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

pub async fn body_of(request: Request<Incoming>) -> Result<Bytes, Failure> {
    let body =
        tokio::time::timeout(BODY_PATIENCE, Limited::new(request.into_body(), MAX_BODY).collect());
    let body = body.await.map_err(Failure::bad_request)?;
    Ok(body
        .map_err(|error| Failure::bad_request(format!("cannot read the body: {error}")))?
        .to_bytes())
}

/// For what may wait behind a request of the guest, which the control plane never does.
/// Not on the runtime's own pool, which panics if it cannot start a thread.
pub async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    let (sender, result) = tokio::sync::oneshot::channel();
    let started = thread::Builder::new().name("request".into()).spawn(|| _ = sender.send(work()));
    started.map_err(|error| Failure::busy(format!("cannot start a thread: {error}")))?;
    result.await.map_err(Failure::busy)
}
