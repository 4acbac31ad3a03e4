//! The socket that a fleet engine takes for cloud-hypervisor's.

use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use ringfence_policies::options;

use super::api::Api;
use super::http::{Response, Stream};
use crate::process::Socket;
use crate::process::descriptors::adopt;

const MAX_CLIENTS: usize = 64;
/// A client that does not read its response holds up the others for no longer.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub enum ApiSocket {
    Made(Socket),
    Inherited(UnixListener),
}

fn inherit(fd: RawFd) -> anyhow::Result<UnixListener> {
    let listener = UnixListener::from(adopt(fd)?);
    listener.local_addr().with_context(|| format!("descriptor {fd} is no Unix socket"))?;
    listener.set_nonblocking(false)?;
    Ok(listener)
}

impl ApiSocket {
    /// `path=`, `fd=`, or a bare path.
    pub fn open(text: &str) -> anyhow::Result<Self> {
        let path = match options::pairs(text).unwrap_or_default()[..] {
            [pair] if pair.key == "fd" => {
                let fd = pair.number(3..=i32::MAX as u32).context("--api-socket")?;
                return inherit(fd as RawFd).map(Self::Inherited).context("--api-socket");
            }
            [pair] if pair.key == "path" => pair.value,
            _ => text,
        };
        let socket = Socket::bind(path.into());
        socket.map(Self::Made).with_context(|| format!("--api-socket: cannot listen on {path}"))
    }

    /// Serves until the process ends.
    pub fn serve(&self, api: Arc<Api>) -> io::Result<()> {
        let (Self::Made(Socket { listener, .. }) | Self::Inherited(listener)) = self;
        let listener = listener.try_clone()?;
        thread::Builder::new().name("api".into()).spawn(move || accept(&listener, &api)).map(drop)
    }
}

fn accept(listener: &UnixListener, api: &Arc<Api>) {
    // Each client's thread holds a clone.
    let seats = Arc::new(());
    for client in listener.incoming() {
        let started = client.and_then(|client| {
            if Arc::strong_count(&seats) > MAX_CLIENTS {
                return Err(io::Error::other(format!("it has {MAX_CLIENTS} already")));
            }
            let (api, seat) = (api.clone(), seats.clone());
            thread::Builder::new().name("api-client".into()).spawn(move || {
                if let Err(error) = converse(client, &api) {
                    log::debug!("an API client failed: {error}");
                }
                drop(seat);
            })
        });
        if let Err(error) = started {
            log::warn!("the API socket cannot take a client: {error}");
            thread::sleep(Duration::from_millis(100));
        }
    }
}

fn converse(client: UnixStream, api: &Api) -> io::Result<()> {
    client.set_write_timeout(Some(WRITE_TIMEOUT))?;
    let mut stream = Stream::new(client);
    loop {
        let request = match stream.read_request() {
            Ok(Some(request)) => request,
            Ok(None) => return Ok(()),
            Err(error) => return stream.send_response(&Response::error(400, &error)),
        };
        let (last, mut sent) = (request.last, Ok(()));
        api.answer(request, |response| sent = stream.send_response(response));
        sent?;
        if last {
            return Ok(());
        }
    }
}
