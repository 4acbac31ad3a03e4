//! `ringfence host metrics`. Whoever has the tenants' sockets can control them, so the exporter, which
//! faces the network, gets its figures from this process instead. It reads nothing from its clients.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::api::metrics::Survey;
use crate::process::outcome::Ending;
use crate::process::{Socket, environment, systemd};

const SOCKET_VARIABLE: &str = "RINGFENCE_METRICS_SOCKET";

pub fn named_socket() -> Option<PathBuf> {
    environment::path(SOCKET_VARIABLE)
}

/// The answer is JSON, so that one that was cut short is not taken for fewer tenants.
pub async fn ask(path: &Path) -> anyhow::Result<String> {
    let read = async {
        let mut answer = Vec::new();
        UnixStream::connect(path).await?.read_to_end(&mut answer).await?;
        serde_json::from_slice::<Result<String, String>>(&answer)?.map_err(|why| anyhow!(why))
    };
    read.await
        .with_context(|| format!("no figures from `ringfence host metrics` at {}", path.display()))
}

pub async fn run() -> anyhow::Result<Ending> {
    let path = named_socket().with_context(|| format!("set {SOCKET_VARIABLE} to a path"))?;
    let listen = || {
        let socket = Socket::bind(path.clone())?;
        fs::set_permissions(&path, Permissions::from_mode(0o660))?;
        socket.listener.set_nonblocking(true)?;
        anyhow::Ok((UnixListener::from_std(socket.listener.try_clone()?)?, socket))
    };
    let (listener, _file) = listen().with_context(|| format!("cannot make {}", path.display()))?;
    systemd::say_ready()?;
    let survey = Arc::new(Survey::default());
    let answer = |mut client: UnixStream| {
        let survey = survey.clone();
        async move {
            let figures = survey.metrics().await.map_err(|error| format!("{error:#}"));
            client.write_all(&serde_json::to_vec(&figures)?).await
        }
    };
    super::seats::serve(async || listener.accept().await.map(|(client, _)| (client, None)), answer)
        .await
}
