//! `ringfence console` and `ringfence logs`.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::Arc;

use crate::tenant::last_words;
use clap::Args;
use crossterm::terminal;
use hyper::Method;
use hyper::body::Bytes;
use serde_json::json;
use tokio::sync::{Notify, mpsc};

use super::output::Output;
use crate::api;
use crate::api::client::{self, Stream};
use crate::process::outcome::Ending;
use crate::process::{TenantName, threads};
use crate::tenant::console::{MAX_PIECE, PlainText};

/// Ctrl-], as in telnet and virsh.
const LEAVE: u8 = 0x1d;

/// Attach to a guest's serial console. Ctrl-] or the end of the input leaves it running
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence console t1")]
pub struct Console {
    name: TenantName,
}

/// Print the last MiB of a guest's serial console, as plain text
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence logs t1 --follow")]
pub struct Logs {
    name: TenantName,
    /// Go on until the tenant ends
    #[arg(long, short)]
    follow: bool,
}

/// The terminal is as it was once this is dropped.
struct Raw;

impl Drop for Raw {
    fn drop(&mut self) {
        // Nothing more can be done for a terminal that has gone.
        let _ = terminal::disable_raw_mode();
    }
}

/// `leave` does not wait for the keys before it, which a stuck guest may never take.
fn read_keys(is_terminal: bool, keys: &mpsc::UnboundedSender<Vec<u8>>, leave: &Notify) {
    let mut piece = [0; MAX_PIECE];
    while let Ok(length @ 1..) = io::stdin().read(&mut piece) {
        if is_terminal && piece[..length].contains(&LEAVE) {
            return leave.notify_one();
        }
        if keys.send(piece[..length].into()).is_err() {
            return;
        }
    }
}

fn show(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
}

impl Console {
    async fn attach(&self) -> anyhow::Result<()> {
        let (mut screen, is_terminal) =
            (Stream::open(&self.name, api::CONSOLE).await?, io::stdin().is_terminal());
        if is_terminal {
            eprintln!("This is the console of {}. Ctrl-] leaves it.", self.name);
        }
        let _raw = is_terminal.then(|| terminal::enable_raw_mode().map(|()| Raw)).transpose()?;
        let ((sender, mut keys), leave) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
        let left = leave.clone();
        std::thread::Builder::new().spawn(move || read_keys(is_terminal, &sender, &leave))?;
        let typing = async {
            while let Some(keys) = keys.recv().await {
                client::type_keys(&self.name, &keys).await?;
            }
            Ok(())
        };
        let showing = async {
            while let Some(bytes) = screen.next().await {
                show(&bytes)?;
            }
            Ok(())
        };
        tokio::select! {
            result = typing => result,
            result = showing => result,
            () = left.notified() => Ok(()),
        }
    }

    pub fn execute(self) -> anyhow::Result<Ending> {
        threads::runtime()?.block_on(self.attach()).map(|()| Ending::Done)
    }
}

impl Logs {
    async fn print(&self, output: Output) -> anyhow::Result<()> {
        let mut plain = PlainText::default();
        let mut print = |bytes: &[u8]| match plain.of(bytes) {
            text if output.json => output.line(&json!({ "text": text }), String::new),
            text => show(text.as_bytes()),
        };
        let (name, left) = (&self.name, |name: &_| last_words::console_of(name).map(Bytes::from));
        if !self.follow {
            let log = client::call(name, Method::GET, api::LOG, Vec::new(), client::PATIENCE).await;
            return Ok(print(&client::or_after_end(name, log, left)?)?);
        }
        let mut log = match Stream::open(name, &format!("{}?{}", api::LOG, api::FOLLOW)).await {
            Ok(log) => log,
            Err(error) => return Ok(print(&client::or_after_end(name, Err(error), left)?)?),
        };
        while let Some(bytes) = log.next().await {
            print(&bytes)?;
        }
        Ok(())
    }

    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        threads::runtime()?.block_on(self.print(output)).map(|()| Ending::Done)
    }
}
