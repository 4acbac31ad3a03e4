//! The routes that last as long as the tenant, and the console's others. Streams have seats of their
//! own, so that they keep no other client out.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use http_body_util::channel::Channel;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::header::{CONNECTION, HeaderValue};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Server;
use super::replies::{Reply, no_content, with_body};
use crate::api;
use crate::tenant::console::MAX_PIECE;
use crate::tenant::{Failure, Tenant};

const MAX_STREAMS: usize = 64;
const EVENT_PAUSE: Duration = Duration::from_millis(100);
const CONSOLE_PAUSE: Duration = Duration::from_millis(20);
const CONSOLE_PIECE: usize = 64 << 10;
/// How long the tenant's end waits for readers that are behind.
const LAST_PATIENCE: Duration = Duration::from_secs(2);
const BYTES: &str = "application/octet-stream";

/// Attached to a response, this is the seat that its client has from now on.
#[derive(Clone)]
pub struct Seat(pub Arc<OwnedSemaphorePermit>);

pub struct Streams {
    seats: Arc<Semaphore>,
    is_ending: AtomicBool,
    /// Each stream has a clone until it has sent all.
    unfinished: Arc<()>,
}

impl Default for Streams {
    fn default() -> Self {
        Self {
            seats: Semaphore::new(MAX_STREAMS).into(),
            is_ending: false.into(),
            unfinished: ().into(),
        }
    }
}

impl Streams {
    /// Call it when there will be nothing more. They stay open until the process ends, which clients wait for.
    pub fn finish(&self) {
        self.is_ending.store(true, SeqCst);
        let start = Instant::now();
        while Arc::strong_count(&self.unfinished) > 1 && start.elapsed() < LAST_PATIENCE {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// `next` returns what is new.
fn stream(
    server: &Server,
    kind: &'static str,
    pause: Duration,
    mut next: impl FnMut(&Tenant) -> Vec<u8> + Send + 'static,
) -> Reply {
    let Server { tenant, streams } = server.clone();
    let full = |_| Failure::busy(format!("{MAX_STREAMS} streams are open already; close one"));
    let seat = streams.seats.clone().try_acquire_owned().map_err(full)?;
    let ((mut sender, body), mut unfinished) =
        (Channel::<Bytes>::new(1), Some(streams.unfinished.clone()));
    tokio::spawn(async move {
        loop {
            let (is_ending, bytes) = (streams.is_ending.load(SeqCst), next(&tenant));
            let is_idle = bytes.is_empty();
            // Nothing is sent for an empty piece, but it has room only when the one before it is out.
            for piece in [bytes.into(), Bytes::new()] {
                if sender.send_data(piece).await.is_err() {
                    return;
                }
            }
            if is_idle {
                unfinished.take_if(|_| is_ending);
                tokio::time::sleep(pause).await;
            }
        }
    });
    let mut response = with_body(kind, body.boxed());
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response.extensions_mut().insert(Seat(seat.into()));
    Ok(response)
}

/// The events that are still kept, and then each new one, as lines of JSON.
pub fn events(server: &Server) -> Reply {
    let mut last = 0;
    stream(server, "application/x-ndjson", EVENT_PAUSE, move |tenant| {
        let mut lines = String::new();
        for record in tenant.life.events.after(last) {
            let mut event = json!(record);
            event["tenant"] = tenant.name.to_string().into();
            lines += &format!("{event}\n");
            last = record.sequence;
        }
        lines.into()
    })
}

fn console_from(server: &Server, mut place: u64) -> Reply {
    stream(server, BYTES, CONSOLE_PAUSE, move |tenant| {
        let bytes;
        (bytes, place) = tenant.life.console.output.read(place, CONSOLE_PIECE);
        bytes
    })
}

pub fn log(server: &Server, query: Option<&str>) -> Reply {
    let tenant = &server.tenant;
    tenant.check_controls_guest()?;
    match query {
        None => Ok(with_body(
            BYTES,
            Full::from(tenant.life.console.output.read(0, usize::MAX).0).boxed(),
        )),
        Some(api::FOLLOW) => console_from(server, 0),
        Some(_) => Err(Failure::bad_request("the only query is ?follow")),
    }
}

fn check_keyboard(tenant: &Tenant) -> Result<(), Failure> {
    tenant.check_controls_guest()?;
    let lack = "its serial port is off, or belongs to cloud-hypervisor's terminal or API client";
    tenant.life.console.has_keyboard().then_some(()).ok_or(Failure::refusal(lack))
}

/// Streams the console from the line that the cursor is in.
pub fn console(server: &Server) -> Reply {
    check_keyboard(&server.tenant)?;
    let place = server.tenant.life.console.output.last_line();
    console_from(server, place)
}

pub fn type_keys(tenant: &Tenant, keys: &[u8]) -> Reply {
    check_keyboard(tenant)?;
    match () {
        _ if keys.len() > MAX_PIECE => {
            Err(Failure::bad_request(format!("type up to {MAX_PIECE} bytes at a time")))
        }
        _ if tenant.life.console.try_type(keys.into()) => Ok(no_content()),
        _ => Err(Failure::busy("the guest has not read what was typed before")),
    }
}
