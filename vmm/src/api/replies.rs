//! What all routes share: bodies and errors.

use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::tenant::Failure;

const MAX_BODY: usize = 64 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(30);

pub type Body = BoxBody<Bytes, std::convert::Infallible>;
pub type Response = hyper::Response<Body>;
pub type Reply = Result<Response, Failure>;

/// An error is a list of causes, as it is in cloud-hypervisor.
pub fn with_error(code: StatusCode, cause: impl ToString) -> Response {
    with_json(code, [cause.to_string()])
}

pub fn with_failure(failure: Failure) -> Response {
    let code = match failure {
        Failure::BadRequest(_) => StatusCode::BAD_REQUEST,
        Failure::Refused(_) => StatusCode::CONFLICT,
        Failure::Busy(_) => StatusCode::SERVICE_UNAVAILABLE,
        Failure::Late(_) => StatusCode::GATEWAY_TIMEOUT,
    };
    with_error(code, failure)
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

pub fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(body).map_err(Failure::bad_request)
}
