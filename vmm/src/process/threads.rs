//! The event loop of a command or a control socket, and threads for work that would block it.

use std::{io, thread};

use anyhow::Context;
use tokio::runtime::{Builder, Runtime};

pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// Runs work that may block. tokio's own pool is no use here, because it panics if it cannot start a thread.
pub async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, result) = tokio::sync::oneshot::channel();
    let started = thread::Builder::new().name("request".into()).spawn(|| _ = sender.send(work()));
    started.context("cannot start a thread")?;
    Ok(result.await?)
}
