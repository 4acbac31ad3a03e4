//! Where `--serial` leads.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::{Condvar, Mutex};

use super::terminal::{Input, Pty};
use super::{Console, ConsoleLog, Spool};
use crate::config::SerialMode;
use crate::confine::sandbox::Files;
use crate::process::Socket;
use crate::process::line_queue::write_patiently;

/// How long the tenant's end waits for a reader that is expected, and for one that may not be there.
const PATIENCE: Duration = Duration::from_secs(5);
const LITTLE_PATIENCE: Duration = Duration::from_millis(300);

pub enum Outlet {
    Nowhere,
    Tty,
    Pty(Pty),
    Log(ConsoleLog),
    Socket(Socket),
}

/// When it is dropped, the last of the output is passed on, and a terminal or a socket's name is given back.
pub struct Attached {
    output: Arc<Spool>,
    _held: Box<dyn Send>,
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.output.close();
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("serial".into()).spawn(work).map(drop)
}

/// A new client takes the last one's place, and gets what nobody has got yet. cloud-hypervisor does the same.
#[derive(Default)]
struct Clients {
    current: Mutex<Option<Arc<UnixStream>>>,
    came: Condvar,
}

impl Clients {
    fn accept(&self, listener: &UnixListener, console: &Arc<Console>) {
        for client in listener.incoming() {
            let Ok(client) = client.map(Arc::new) else {
                thread::sleep(LITTLE_PATIENCE);
                continue;
            };
            self.current
                .lock()
                .replace(client.clone())
                .iter()
                .for_each(|old| _ = old.shutdown(Shutdown::Both));
            self.came.notify_one();
            let console = console.clone();
            spawn(move || _ = console.type_all(&*client))
                .unwrap_or_else(|error| log::warn!("the console's client cannot type: {error}"));
        }
    }

    fn write(&self, bytes: &[u8]) {
        let mut current = self.current.lock();
        loop {
            self.came.wait_while(&mut current, |current| current.is_none());
            let Some(client) = current.clone() else { continue };
            if parking_lot::MutexGuard::unlocked(&mut current, || (&*client).write_all(bytes))
                .is_ok()
            {
                return;
            }
            current.take_if(|it| Arc::ptr_eq(it, &client));
        }
    }
}

impl Outlet {
    /// Refuses what [`Self::open`] would, but changes nothing.
    pub fn check(mode: &SerialMode, own_files: &[PathBuf]) -> anyhow::Result<()> {
        match mode {
            SerialMode::File(path) => ConsoleLog::check(path, own_files)?,
            SerialMode::Socket(path) => {
                let is_free =
                    path.metadata().is_ok_and(|it| it.file_type().is_socket()) || !path.exists();
                ensure!(
                    is_free,
                    "{} is there, and is no socket; name another file",
                    path.display()
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// Lets the sandbox reach what [`Self::open`] needs.
    pub fn add_files(mode: &SerialMode, files: &mut Files) {
        match mode {
            SerialMode::File(path) => files.create(path),
            SerialMode::Socket(path) => files.listen(path),
            SerialMode::Pty => {
                ["/dev/ptmx", "/dev/pts"].into_iter().for_each(|it| files.read_and_write(it))
            }
            _ => {}
        }
    }

    /// Opening starts no thread. `own_files` are the files that a log may not be.
    pub fn open(mode: &SerialMode, own_files: &[PathBuf]) -> anyhow::Result<Self> {
        let open = || {
            anyhow::Ok(match mode {
                SerialMode::Off | SerialMode::Null => Self::Nowhere,
                SerialMode::Tty => Self::Tty,
                SerialMode::Pty => Self::Pty(Pty::of_serial_port().context("cannot make a terminal")?),
                SerialMode::File(path) => Self::Log(ConsoleLog::open(path, own_files)?),
                SerialMode::Socket(path) => Self::Socket(Socket::bind(path.clone()).with_context(|| {
                    format!("cannot listen on {} (give a free name, in a folder that the tenant can write)", path.display())
                })?),
            })
        };
        open().context("--serial")
    }

    /// Passes the output on, and takes no input.
    pub fn follow(self, output: &Arc<Spool>) -> io::Result<Attached> {
        match self {
            Self::Log(mut log) => output.follow(PATIENCE, move |bytes| log.append(bytes))?,
            Self::Tty => output.follow(PATIENCE, |bytes| write_patiently(io::stdout(), bytes))?,
            _ => {}
        }
        Ok(Attached { output: output.clone(), _held: Box::new(()) })
    }

    pub fn attach(self, console: &Arc<Console>) -> io::Result<Attached> {
        self.attach_to(console.output.clone(), console)
    }

    /// Passes this output on, and types the input into the console.
    pub fn attach_to(self, output: Arc<Spool>, console: &Arc<Console>) -> io::Result<Attached> {
        let typed_into = console.clone();
        let held: Box<dyn Send> = match self {
            Self::Nowhere | Self::Log(_) => return self.follow(&output),
            Self::Tty => {
                let mut attached = self.follow(&output)?;
                attached._held = Box::new(Input::start(typed_into)?);
                return Ok(attached);
            }
            Self::Pty(Pty { ours, theirs, path }) => {
                log::warn!("the serial port is {}", path.display());
                console.pty.get_or_init(|| path);
                let input = ours.try_clone()?;
                spawn(move || _ = typed_into.type_all(input))?;
                output.follow(LITTLE_PATIENCE, move |bytes| write_patiently(&ours, bytes))?;
                // While this is open, a client's leaving is no hangup.
                Box::new(theirs)
            }
            Self::Socket(socket) => {
                let (listener, clients) =
                    (socket.listener.try_clone()?, Arc::new(Clients::default()));
                let accepting = clients.clone();
                spawn(move || accepting.accept(&listener, &typed_into))?;
                output.follow(LITTLE_PATIENCE, move |bytes| clients.write(bytes))?;
                Box::new(socket)
            }
        };
        Ok(Attached { output, _held: held })
    }
}
