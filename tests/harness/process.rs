//! A child process whose output can be waited for, and is saved.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::DEADLINE;

#[derive(Default)]
struct Stream {
    /// The text so far, and whether it has ended.
    state: Mutex<(String, bool)>,
    grew: Condvar,
}

impl Stream {
    fn follow(mut pipe: impl Read + Send + 'static) -> (Arc<Self>, JoinHandle<()>) {
        let stream = Arc::new(Self::default());
        let shared = stream.clone();
        let reader = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                let text =
                    buffer[..length].iter().filter(|byte| byte.is_ascii() && **byte != b'\r');
                shared.state.lock().0.extend(text.map(|byte| char::from(*byte)));
                shared.grew.notify_all();
                // Lets a console's bytes gather: a wake-up for each is dear under emulation.
                thread::sleep(Duration::from_millis(5));
            }
            shared.state.lock().1 = true;
            shared.grew.notify_all();
        });
        (stream, reader)
    }
}

/// Our end and the child's. cloud-hypervisor reads its input only from a terminal.
fn raw_terminal() -> rustix::io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    let mut settings = tcgetattr(&theirs)?;
    settings.make_raw();
    tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    Ok((ours.into(), theirs))
}

/// Killed when it is dropped.
pub struct Process {
    child: Child,
    /// The process that has its streams after an upgrade.
    successor: Mutex<Option<Pid>>,
    input: File,
    command: String,
    output: Arc<Stream>,
    errors: Arc<Stream>,
    readers: Vec<JoinHandle<()>>,
    /// How much of the output `expect` has passed.
    consumed: Mutex<usize>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (input, terminal) = raw_terminal().unwrap();
        command.stdin(terminal).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (output, first) = Stream::follow(child.stdout.take().unwrap());
        let (errors, second) = Stream::follow(child.stderr.take().unwrap());
        let (command, readers) = (format!("{command:?}"), vec![first, second]);
        Self {
            child,
            successor: None.into(),
            input,
            command,
            output,
            errors,
            readers,
            consumed: Mutex::new(0),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        self.output.state.lock().0.clone()
    }

    pub fn errors(&self) -> String {
        self.errors.state.lock().0.clone()
    }

    pub fn send(&self, line: &str) {
        writeln!(&self.input, "{line}").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.successor.lock().unwrap_or(Pid::from_child(&self.child)), signal)
            .unwrap();
    }

    pub fn pass_to(&self, successor: u64) {
        *self.successor.lock() = Pid::from_raw(successor as i32);
    }

    /// Waits for `marker`, and returns the output between the last marker and this one.
    #[track_caller]
    pub fn expect(&self, marker: &str) -> String {
        let (mut consumed, mut state) = (self.consumed.lock(), self.output.state.lock());
        let deadline = Instant::now() + DEADLINE;
        loop {
            let (fresh, ended) = (&state.0[*consumed..], state.1);
            if let Some((before, _)) = fresh.split_once(marker) {
                *consumed += before.len() + marker.len();
                return before.into();
            }
            let tail = fresh[fresh.len().saturating_sub(3000)..].to_owned();
            if ended || self.output.grew.wait_until(&mut state, deadline).timed_out() {
                panic!("{marker:?} never came. Output:\n{tail}\nErrors:\n{}", self.errors());
            }
        }
    }

    /// The exit code; `None` if a signal ended it or it is still running after `limit`.
    pub fn wait_for(&mut self, limit: Duration) -> Option<i32> {
        let start = Instant::now();
        while start.elapsed() < limit {
            if let Some(status) = self.child.try_wait().unwrap() {
                self.readers.drain(..).for_each(|reader| reader.join().unwrap());
                return status.code();
            }
            thread::sleep(Duration::from_millis(20));
        }
        None
    }

    /// By a signal too.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) -> Option<i32> {
        self.wait_for(DEADLINE)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // The process may have ended already.
        let _ = self.child.kill();
        self.successor.lock().iter().for_each(|it| _ = kill_process(*it, Signal::KILL));
        self.wait();
        let test = thread::current().name().unwrap_or("main").replace("::", "-");
        let folder = std::env::var("LAB_LOGS").unwrap_or("/lab/logs".into());
        let path = format!("{folder}/{test}-{}.log", COUNT.fetch_add(1, Ordering::Relaxed));
        let log = format!("{}\n{}\n{}", self.command, self.output(), self.errors());
        // Synced, because the host may be stopped at its deadline.
        let saved = fs::write(&path, log).and_then(|()| File::open(&path)?.sync_all());
        saved.unwrap_or_else(|error| eprintln!("cannot save {path}: {error}"));
    }
}
