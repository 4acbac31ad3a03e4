//! The one process that needs the privilege to read the kernel's log. It passes on only faults,
//! and reads nothing from its clients.

use std::os::unix::fs::{PermissionsExt, chown};
use std::{fs, io};

use anyhow::Context;
use ringfence_backend::iommu::status::Fault;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast;

use super::faults::{self, Source};
use crate::process::Socket;

const MAX_CLIENTS: usize = 4096;
/// A client that is further behind misses faults.
const BACKLOG: usize = 256;

/// Returns only with an error. `on_ready` is called once clients can connect.
pub async fn run(
    group: Option<u32>,
    on_ready: impl FnOnce() -> io::Result<()>,
    show: impl Fn(&Fault),
) -> anyhow::Result<()> {
    let source = Source::kernel();
    let mut source =
        source.context("cannot read /dev/kmsg; run this as root, or with CAP_SYSLOG")?;
    let path = faults::socket_path();
    let listen = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let socket = Socket::bind(path.clone())?;
        chown(&path, None, group)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o660))?;
        socket.listener.set_nonblocking(true)?;
        io::Result::Ok((UnixListener::from_std(socket.listener.try_clone()?)?, socket))
    };
    let (listener, _socket) =
        listen().with_context(|| format!("cannot listen on {}", path.display()))?;
    on_ready()?;

    let lines = broadcast::Sender::new(BACKLOG);
    tokio::spawn(accept(listener, lines.clone()));
    loop {
        let fault = source.next().await.context("cannot read /dev/kmsg")?;
        show(&fault);
        // The send fails only while no tenant listens.
        let _ = lines.send(format!("{}\n", serde_json::to_string(&fault)?));
    }
}

async fn accept(listener: UnixListener, lines: broadcast::Sender<String>) {
    loop {
        match listener.accept().await {
            Ok((client, _)) if lines.receiver_count() < MAX_CLIENTS => {
                _ = tokio::spawn(feed(client, lines.subscribe()))
            }
            Ok(_) => log::warn!("a tenant was turned away, because {MAX_CLIENTS} listen already"),
            Err(error) => {
                log::warn!("cannot accept a tenant: {error}");
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        }
    }
}

async fn feed(mut client: UnixStream, mut lines: broadcast::Receiver<String>) -> io::Result<()> {
    loop {
        tokio::select! {
            line = lines.recv() => client.write_all(line.unwrap_or_default().as_bytes()).await?,
            // A client has nothing to say, so this is its end.
            _ = client.read_u8() => return Ok(()),
        }
    }
}
